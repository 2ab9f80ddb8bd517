"""Launches the kernel for depthwise convolutions, which is faster than cuDNN's."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import contiguous, example_of
from aotc.compiler.backend.gpu.kernels.depthwise import depthwise_filter
from aotc.compiler.backend.gpu.norms import WORKED_IN_FLOAT32

_DEPTHWISE_SIDES = (3, 5, 7)
_LEAST_CHANNELS = 32
_MOST_COLUMNS = 16  # of the input, in one block


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """With aotc's kernel, if each channel has a small square filter of its own."""
    is_fixed = all(isinstance(size, int) for size in (*weight.shape, *stride, *padding, *dilation, groups))
    if is_fixed and x.dim() == 4 and x.dtype in WORKED_IN_FLOAT32 and groups >= _LEAST_CHANNELS:
        is_depthwise = any(weight.shape == (groups, 1, side, side) for side in _DEPTHWISE_SIDES)
        if is_depthwise and {*stride} in ({1}, {2}) and len({*padding}) == 1 and {*dilation} == {1}:
            filtered = _depthwise(x, weight, stride[0], padding[0])
            return filtered if bias is None else filtered + bias.view(-1, 1, 1)
    return torch.ops.aten.conv2d.default(x, weight, bias, stride, padding, dilation, groups)


def _depthwise(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """The convolution of each channel of `x` with its own square filter."""
    (images, _, height, width), (channels, _, side, _) = x.shape, weight.shape
    out_height, out_width = ((size + 2 * padding - side) // stride + 1 for size in (height, width))
    rows, blocks = images * out_height, _blocks(example_of(out_width), stride)
    tiles = (rows, blocks["BLOCK_R"]), (out_width, blocks["SPAN"]), (channels, blocks["BLOCK_C"])
    out, pixels = x.new_empty(rows * out_width * channels), contiguous(x.permute(0, 2, 3, 1))
    wrap_triton(depthwise_filter)[math.prod(triton.cdiv(*each) for each in tiles),](
        pixels,
        contiguous(weight),
        out,
        *(rows, height, width, out_height, out_width),
        **{"C": channels, "K": side, "STRIDE": stride, "PAD": padding, **blocks},
    )
    return out.view(images, out_height, out_width, channels).permute(0, 3, 1, 2)


def _blocks(width: int, stride: int) -> dict[str, int]:
    """Even parts of a result of this width, each as wide as a thread's registers allow."""
    span = triton.cdiv(width, triton.cdiv(width, _MOST_COLUMNS // stride))
    return {"SPAN": span, "BLOCK_R": 8 if span * stride > _MOST_COLUMNS // 2 else 16, "BLOCK_C": 32}
