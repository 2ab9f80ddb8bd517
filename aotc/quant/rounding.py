"""Rounds a float matrix into a `PackedLayout`, for `--quantize` and for the weights that checks make up."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from aotc.quant.layout import PackedLayout
from aotc.quant.packing import CODE_DTYPES, E4M3_MOST, SCALE_DTYPES, Parts, pack_codes, scale_values

_MOST = {"int4": 7.0, "int8": 127.0, "e4m3": E4M3_MOST, "e2m1": 6.0}
_TINY = torch.finfo(torch.float32).tiny
# The levels at which a search tries a group's largest element. The last level is 8, so 8.6 clips it.
# Seven trials would take a further 0.5% off the error, and twice the time.
_TRIED_LEVELS = (8.0, 7.0, 8.6)
# Activations of up to this size fit the stored scale of a weight that was not calibrated.
_STATIC_RANGE = 16.0


def round_weight(layout: PackedLayout, weight: Tensor) -> list[Tensor]:
    """The tensors of `layout` that come nearest to the float32 matrix `weight`."""
    outputs, inputs = weight.shape
    width = layout.width(inputs)
    weight = pad(weight, (0, width - inputs)) if width > inputs else weight
    row_scales = input_scales = zeros = None
    if layout.row_scale:
        row_scales = (weight.abs().amax(1) / (_MOST[layout.element] * E4M3_MOST)).clamp(min=_TINY)
        weight = weight / row_scales[:, None]
    if layout.activations == "static":
        input_scales = weight.new_full([1], _STATIC_RANGE / E4M3_MOST)
    groups = weight.reshape(outputs, -1, layout.group or width)
    if layout.zeros:
        codes, scales, zeros = _with_zeros(layout, groups)
    else:
        codes, scales = _about_zero(layout, groups)
    shape = (outputs, -1) if layout.group else (outputs,)
    zeros = None if zeros is None else zeros.view(shape)
    return pack_codes(layout, Parts(codes.flatten(1), scales.view(shape), zeros, row_scales, input_scales))


def _with_zeros(layout: PackedLayout, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    first, last = (0, 15) if layout.bits == 4 else (-128, 127)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales, divisors = _stored(layout, (high - low) / (last - first))
    zeros = (first - low / divisors).round_().clamp_(first, last)
    codes = (groups / divisors).round_().add_(zeros).clamp_(first, last)
    return codes.to(CODE_DTYPES[layout.element]), scales, zeros.to(CODE_DTYPES[layout.element])


def _about_zero(layout: PackedLayout, groups: Tensor) -> tuple[Tensor, Tensor]:
    most = _MOST[layout.element]
    if layout.element == "int4" and layout.scale != "e8m0":
        scales, divisors = _stored(layout, _searched_scales(groups))
    else:
        scales, divisors = _stored(layout, (groups.abs().amax(2, keepdim=True) / most).clamp(min=_TINY))
    scaled = groups / divisors
    if layout.element == "int4":
        return scaled.round_().clamp_(-8, 7).add_(8).to(torch.uint8), scales
    scaled.clamp_(-most, most)
    if layout.element == "e2m1":
        # The sizes are half apart up to 2, then one apart up to 4, and the last is 6.
        size = scaled.abs()
        steps = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4).round_()
        return steps.add_(scaled < 0, alpha=8).to(torch.uint8), scales
    return (scaled.round_() if layout.is_integer else scaled).to(CODE_DTYPES[layout.element]), scales


def _searched_scales(groups: Tensor) -> Tensor:
    """For each group, the best of a few scales by squared error.

    The levels run from -8 to 7, so the scale takes the sign that puts the largest element on the longer side.
    """
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    largest = torch.where(high > -low, high, low)
    units = groups / largest.masked_fill(largest == 0, 1)
    best, best_fit = torch.zeros_like(largest), torch.zeros_like(largest)
    levels = torch.empty_like(units)
    for level in _TRIED_LEVELS:
        torch.mul(units, -level, out=levels).round_().clamp_(-8, 7)
        squares = torch.linalg.vector_norm(levels, dim=2, keepdim=True).square_().clamp_(min=1)
        overlap = levels.mul_(units).sum(2, keepdim=True)
        # By least squares, this scale suits these levels best, and takes `fit` off the squared error.
        scale = overlap / squares
        fit = scale * overlap
        best, best_fit = torch.where(fit > best_fit, scale, best), torch.maximum(fit, best_fit)
    return best * largest


def _stored(layout: PackedLayout, scales: Tensor) -> tuple[Tensor, Tensor]:
    """`scales` as they are kept, and what to divide by: their values then, but for 1 in place of 0."""
    if layout.scale == "e8m0":
        stored = (scales.log2().ceil() + 127).clamp(0, 254).to(torch.uint8)
    elif layout.scale == "e4m3":
        stored = scales.clamp(-E4M3_MOST, E4M3_MOST).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        most = torch.finfo(SCALE_DTYPES[layout.scale]).max
        stored = scales.clamp(-most, most).to(SCALE_DTYPES[layout.scale])
    values = scale_values(layout, stored)
    return stored, values.masked_fill(values == 0, 1)
