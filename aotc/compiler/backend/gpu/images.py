"""Forms of the operators on images that are faster on a GPU than what Inductor makes of torch's own."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import contiguous, example_of
from aotc.compiler.backend.gpu.kernels.depthwise import depthwise_filter

_WORKED_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)
_DEPTHWISE_SIDES = (3, 5, 7)
_LEAST_CHANNELS = 32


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
    if is_fixed and x.dim() == 4 and x.dtype in _WORKED_IN_FLOAT32 and groups >= _LEAST_CHANNELS:
        is_depthwise = any(weight.shape == (groups, 1, side, side) for side in _DEPTHWISE_SIDES)
        if is_depthwise and {*stride} in ({1}, {2}) and len({*padding}) == 1 and {*dilation} == {1}:
            filtered = depthwise(x, weight, stride[0], padding[0])
            return filtered if bias is None else filtered + bias.view(-1, 1, 1)
    return torch.ops.aten.conv2d.default(x, weight, bias, stride, padding, dilation, groups)


def depthwise(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """The convolution of each channel of `x` with its own square filter."""
    (images, _, height, width), (channels, _, side, _) = x.shape, weight.shape
    out_height, out_width = ((size + 2 * padding - side) // stride + 1 for size in (height, width))
    rows, blocks = images * out_height, depthwise_blocks(example_of(out_width))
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


def depthwise_blocks(width: int) -> dict[str, int]:
    """How the kernel divides a result of this width."""
    return {"SPAN": 7 if width % 7 == 0 else 8, "BLOCK_R": 8, "BLOCK_C": 64, "num_warps": 4}


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> Tensor:
    """With `rsqrt`, as torch's kernel has. An exact root and quotient take longer than an element's load."""
    if training or mean is None or variance is None or x.dtype not in _WORKED_IN_FLOAT32:
        return torch.batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon, cudnn)
    normed = (x.float() - _by_channel(mean, x)) * (_by_channel(variance, x) + epsilon).rsqrt()
    return _scaled(normed, weight, bias).to(x.dtype)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn: bool = True,
) -> Tensor:
    """Reduces each row of each channel first. In a channels-last image, a group's elements lie far apart."""
    if x.dim() != 4 or x.dtype not in _WORKED_IN_FLOAT32 or not isinstance(x.shape[1], int):
        return torch.group_norm(x, groups, weight, bias, epsilon, cudnn)
    width = x.shape[1] // groups
    # The variance of a group is that within its rows plus that between them.
    rows = torch.var_mean(x.float().permute(0, 2, 3, 1), 2, correction=0)
    within, means = (each.unflatten(2, (groups, width)) for each in rows)
    mean = means.mean((1, 3))
    scale = ((within + (means - mean[:, None, :, None]).square()).mean((1, 3)) + epsilon).rsqrt()
    mean, scale = (
        each[:, :, None].expand(-1, -1, width).flatten(1)[:, :, None, None] for each in (mean, scale)
    )
    return _scaled((x.float() - mean) * scale, weight, bias).to(x.dtype)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(weight, x)
    return x if bias is None else x + _by_channel(bias, x)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.float().view(-1, *[1] * (x.dim() - 2))
