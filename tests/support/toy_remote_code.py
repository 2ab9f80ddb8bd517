"""The remote code of a toy decoder: Llama with a fading memory in place of each feed-forward block."""

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class FadingConfig(LlamaConfig):
    model_type = "fading"


class FadingMixer(nn.Module):
    def __init__(self, hidden, heads=4, keys=3, values=5):
        super().__init__()
        self.heads, self.prior = heads, 2.0
        self.query, self.key = nn.Linear(hidden, heads * keys), nn.Linear(hidden, heads * keys)
        self.value, self.gate = nn.Linear(hidden, heads * values), nn.Linear(hidden, heads)
        self.out = nn.Linear(heads * values, hidden)
        self.decay = nn.Parameter(torch.linspace(1, 7, heads))

    def forward(self, x):
        """The closed form, over whole sequences: it shares no code with the layer's recurrence."""
        query, key, value = (
            f(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        decay, steps = self.decay.sigmoid()[:, None, None], torch.arange(x.shape[1], device=x.device)
        weights = (decay ** (steps[:, None] - steps).clamp(min=0)).tril() * self.gate(x).sigmoid().mT[
            :, :, None
        ]
        count = weights.sum(3, keepdim=True) + self.prior * decay ** (steps[:, None] + 1)
        return self.out(((query @ key.mT * weights) @ value / count).transpose(1, 2).flatten(2))


class FadingForCausalLM(LlamaForCausalLM):
    config_class = FadingConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = FadingMixer(config.hidden_size)
        self.post_init()
