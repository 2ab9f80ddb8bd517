"""The selective scan of Mamba-2."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from aotc.layers.convolution import convolve
from aotc.layers.interface import Forwards
from aotc.layers.recurrent import RecurrentLayer, Sequences

_BLOCK = 64  # tokens of a prompt that are scanned at once; the work for each grows with it


def _bamba_forward(self: Any, hidden_states: Tensor, **unused: object) -> Tensor:
    inner, heads, groups = self.intermediate_size, self.num_heads, self.n_groups
    gate, mixed, step = self.in_proj(hidden_states[0]).split([inner, self.conv_dim, heads], -1)
    mixed = self.act(convolve(self.conv1d, mixed)).float()
    x, b, c = mixed.split([inner, groups * self.ssm_state_size, groups * self.ssm_state_size], -1)
    x, b, c = x.unflatten(1, (heads, -1)), b.unflatten(1, (groups, -1)), c.unflatten(1, (groups, -1))
    step = softplus(step + self.dt_bias).clamp(*self.time_step_limit).float()
    scanned = torch.ops.aotc.selective_scan(x * step[:, :, None], -self.A_log.float().exp() * step, b, c)
    normed = self.norm((scanned + self.D[:, None] * x).flatten(1), gate)
    out: Tensor = self.out_proj(normed.to(hidden_states.dtype))
    return out[None]


class SelectiveScan(RecurrentLayer):
    """For each token and head, sets `state = exp(decay) * state + outer(x, b)` and gives `state @ c`.

    `x` is `[tokens, heads, size]`, `decay` is `[tokens, heads]`, and `b` and `c` are
    `[tokens, groups, state size]`.
    """

    arguments = "Tensor x, Tensor decay, Tensor b, Tensor c"
    token_inputs = 4

    def forwards(self) -> Forwards:
        return {"BambaMixer": _bamba_forward}

    def initial_state(self, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[1:], b.shape[2])

    def run(
        self, sequences: Sequences, x: Tensor, decay: Tensor, b: Tensor, c: Tensor, number: int
    ) -> Tensor:
        # Each head gets its group's `b` and `c`, once for all the sequences.
        heads = x.shape[1]
        b, c = (t[:, :, None].expand(-1, -1, heads // t.shape[1], -1).flatten(1, 2) for t in (b, c))
        return super().run(sequences, x, decay, b, c, number)

    def decode(self, states: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        states = torch.addcmul(states * decay.exp()[:, :, None, None], x[:, :, :, None], b[:, :, None])
        return (states @ c[:, :, :, None])[..., 0], states

    def prefill(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a block of tokens at a time. Within a block the scan is attention, weighted by the decay."""
        parts = []
        for block in zip(*[t.split(_BLOCK) for t in inputs], strict=True):
            x, decay, b, c = (t.transpose(0, 1) for t in block)
            # Summed from each token on: a difference of running sums would lose the small terms.
            between = decay[:, :, None].expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()
            out = (c @ b.mT * between) @ x
            added = (x * between[:, -1, :, None]).mT @ b
            if state is not None:
                kept = decay.cumsum(1).exp()[:, :, None]
                out, added = out + c @ state.mT * kept, added + state * kept[:, -1:]
            state = added
            parts.append(out.transpose(0, 1))
        assert state is not None
        return torch.cat(parts), state
