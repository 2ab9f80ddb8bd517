"""The short causal convolution of hybrid decoders."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from aotc.layers.interface import Forwards
from aotc.layers.recurrent import RecurrentLayer


def convolve(conv: torch.nn.Conv1d, x: Tensor) -> Tensor:
    """Calls the operator in place of `conv`, on `[tokens, channels]`."""
    out: Tensor = torch.ops.aotc.causal_conv(x, conv.weight, conv.bias)
    return out


def _lfm2_forward(self: Any, hidden_states: Tensor, **unused: object) -> Tensor:
    before, after, x = self.in_proj(hidden_states[0]).chunk(3, -1)
    out: Tensor = self.out_proj(after * convolve(self.conv, before * x))
    return out[None]


class Convolution(RecurrentLayer):
    """Convolves each channel of `x` with its part of `weight`, which is `[channels, 1, width]`.

    The state is the last `width - 1` inputs, which are still in reach.
    """

    arguments = "Tensor x, Tensor weight, Tensor? bias"

    def forwards(self) -> Forwards:
        return {"Lfm2ShortConv": _lfm2_forward}

    def initial_state(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return x.new_zeros(x.shape[1], weight.shape[2] - 1)

    def decode(self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        window = torch.cat([states, x[:, :, None]], 2)
        out = (window.float() * weight[:, 0]).sum(2)
        return (out if bias is None else out + bias).to(x.dtype), window[:, :, 1:]

    def prefill(
        self, state: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        window = torch.cat([self.initial_state(x, weight, bias) if state is None else state, x.T], 1)
        return conv1d(window[None], weight, bias, groups=x.shape[1])[0].T, window[:, len(x) :]
