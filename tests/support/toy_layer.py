"""A toy stateful layer: a decayed sum of outer products for each head, divided by a decayed count."""

import torch

from aotc.layers.recurrent import RecurrentLayer


def forward(self, hidden_states):
    x = hidden_states[0]
    query, key, value = (f(x).unflatten(1, (self.heads, -1)) for f in (self.query, self.key, self.value))
    read = torch.ops.aotc.fading_memory(
        query, key, value, self.gate(x).sigmoid(), self.decay.sigmoid(), self.prior
    )
    return self.out(read.flatten(1))[None]


class FadingMemory(RecurrentLayer):
    # query and key are [tokens, heads, keys], value is [tokens, heads, values], gate is [tokens, heads].
    arguments = "Tensor query, Tensor key, Tensor value, Tensor gate, Tensor decay, float prior"
    token_inputs = 4

    def forwards(self):
        return {"FadingMixer": forward}

    def result(self, query, key, value, gate, decay, prior):
        return torch.empty_like(value)

    def initial_state(self, query, key, value, gate, decay, prior):
        """Each head's outer products, flattened, and then its count, which does not start at zero."""
        state = key.new_zeros(key.shape[1], key.shape[2] * value.shape[2] + 1, dtype=torch.float32)
        state[:, -1] = prior
        return state

    def decode(self, states, query, key, value, gate, decay, prior):
        outer = (key[..., None] * value[..., None, :]).flatten(2)
        states = decay[:, None] * states + gate[..., None] * torch.nn.functional.pad(outer, (0, 1), value=1.0)
        mean = (states[..., :-1] / states[..., -1:]).unflatten(2, (key.shape[2], -1))
        return (query[..., None] * mean).sum(2).to(value.dtype), states

    def split(self, dim, parts, query, key, value, gate, decay, prior):
        return [(1, parts)] * 4 + [(0, parts), None] if dim == 1 else None
