"""Forms of norms from which Inductor makes faster GPU kernels than from torch's own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

WORKED_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)


def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, epsilon: float | None = None
) -> Tensor:
    """With a product for the mean's quotient, which a fused loop may work out again for every element."""
    if (
        epsilon is None
        or x.dtype not in WORKED_IN_FLOAT32
        or not all(isinstance(size, int) for size in shape)
    ):
        return torch.rms_norm(x, shape, weight, epsilon)
    squares = x.float().square().sum(tuple(range(-len(shape), 0)), keepdim=True)
    normed = x.float() * (squares * (1 / max(math.prod(shape), 1)) + epsilon).rsqrt()
    return (normed if weight is None else normed * weight.float()).to(x.dtype)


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
    if training or mean is None or variance is None or x.dtype not in WORKED_IN_FLOAT32:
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
    if x.dim() != 4 or x.dtype not in WORKED_IN_FLOAT32 or not isinstance(x.shape[1], int):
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
