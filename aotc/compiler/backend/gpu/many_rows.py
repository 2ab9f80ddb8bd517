"""Packed linear layers of so many rows that arithmetic bounds them, which cuBLAS then does."""

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton
from torch.nn.functional import pad

from aotc.compat.private_torch import scaled_mm
from aotc.compiler.backend.compat.any_size import contiguous
from aotc.compiler.backend.gpu.activations import rounded_rows
from aotc.compiler.backend.gpu.kernels.tiles import widen_weight
from aotc.compiler.backend.gpu.stored import Stored, flat
from aotc.quant.layout import ACTIVATION_GROUP, PackedLayout
from aotc.quant.packing import E4M3_MOST, named_parts, scale_values

_ROWS, _COLUMNS = 8, 512


def widened_products(x: Tensor, weight: Stored) -> Tensor:
    """The matrix `x` times a copy of `weight` in its dtype, which lasts for this product only."""
    wide = x.new_empty(weight.outputs * weight.inputs)
    blocks = triton.cdiv(weight.outputs, _ROWS) * triton.cdiv(weight.inputs, _COLUMNS)
    constants = weight.tile_constants(x.dtype, _COLUMNS) | {"BLOCK_N": _ROWS}
    wrap_triton(widen_weight)[blocks,](*weight.arguments(), flat(x), wide, **constants, num_warps=4)
    return x @ wide.view(weight.outputs, weight.inputs).T


def rounded_products(x: Tensor, weight: Stored, layout: PackedLayout) -> Tensor:
    """The same on FP8 tensor cores, with `x` rounded as by `aotc.quant.packing.rounded_activations`."""
    parts, rows = named_parts(layout, weight.tensors), x.shape[0]
    scales = scale_values(layout, parts.scales).view(weight.outputs, -1)
    if parts.row_scales is not None:
        scales = scales * parts.row_scales[:, None]
    if layout.group:
        # cuBLAS takes rows in fours, and each operand's scales by group and then by row.
        groups = pad(x, (0, 0, 0, -rows % 4)).float().unflatten(1, (-1, ACTIVATION_GROUP))
        factors = _factors(groups)
        codes = _codes(groups, factors).flatten(1)
        both = contiguous(factors.squeeze(2).T).T, contiguous(scales.T)
        return scaled_mm(codes, parts.values.T, *both, out_dtype=x.dtype)[:rows]
    if parts.input_scales is None:
        codes, factors, one = rounded_rows(x)
    else:
        factors, one = parts.input_scales[0], scales.new_ones(())
        codes = _codes(x.float(), factors)
    # With scales for rows, torch has only a slower kernel. So the kernel that reads the sums scales them.
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype
    sums = scaled_mm(codes, parts.values.T, one, one, out_dtype=dtype)
    return (sums.float() * factors * scales.T).to(x.dtype)


def _factors(x: Tensor) -> Tensor:
    return (x.abs().amax(-1, keepdim=True) / E4M3_MOST).clamp(min=torch.finfo(torch.float32).tiny)


def _codes(x: Tensor, factors: Tensor) -> Tensor:
    return (x / factors).clamp(-E4M3_MOST, E4M3_MOST).to(torch.float8_e4m3fn)
