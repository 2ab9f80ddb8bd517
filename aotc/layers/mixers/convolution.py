"""The short causal convolution of hybrid decoders."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from aotc.errors import BuildError
from aotc.layers.interface import Functions
from aotc.layers.mixers.operands import only_sequence
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.recurrent_kernels import RecurrentKernels
from aotc.layers.splits import Parts, Split


def _causal_conv1d(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **options: object,
) -> Tensor:
    # Imported here because a load must not import transformers.
    from transformers.activations import ACT2FN

    if dilation != 1:
        raise BuildError("its causal convolution is dilated, and aotc's is not")
    x = only_sequence(hidden_states, options).transpose(0, 1).to(weight.dtype)
    out: Tensor = torch.ops.aotc.causal_conv(x, weight.unsqueeze(1), bias)
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.to(hidden_states.dtype).transpose(0, 1)[None]


class Convolution(RecurrentLayer):
    """Convolves each channel of `x` with its part of `weight`, which is `[channels, 1, width]`.

    The state is the last `width - 1` inputs, which are still in reach.
    """

    arguments = "Tensor x, Tensor weight, Tensor? bias"
    kernels = RecurrentKernels("aotc.compiler.backend.gpu.kernels.convolution")

    def functions(self) -> Functions:
        return {"causal_conv1d_fn": _causal_conv1d}

    def split(self, dim: int, parts: Parts, *args: Tensor | None) -> list[Split] | None:
        return [(1, parts), (0, parts), (0, parts)] if dim == 1 else None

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
