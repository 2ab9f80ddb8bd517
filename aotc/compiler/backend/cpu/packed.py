"""Packed linear layers and experts as calls of `cpu/packed.cpp`, for every `PackedLayout`.

The kernel computes in float32 and never rounds its input, whatever the layout allows.
"""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from aotc.compiler.backend.compat.any_size import contiguous
from aotc.compiler.backend.cpu.weights import finished, float_rows, scaled_linear
from aotc.layers.experts import add_up
from aotc.quant.format import find_format
from aotc.quant.layout import Element, PackedLayout, Scale
from aotc.quant.packing import Parts, named_parts


def linear(layout: PackedLayout, x: Tensor, weight: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """As `aotc.quant.operators.quantized_linear`."""
    parts = named_parts(layout, weight)
    if layout.key == "int8":
        return scaled_linear(x, weight, bias)
    products = _products(layout, x, parts, None).view(*x.shape[:-1], len(parts.values))
    return finished(products if parts.row_scales is None else products * parts.row_scales, bias, x.dtype)


def expert_linear(
    x: Tensor, weight: Sequence[Tensor], format: str, ids: Tensor, shares: Tensor | None, transposed: bool
) -> Tensor:
    """As `aotc.layers.experts.expert_linear`. A packed weight is never `transposed`."""
    layout = find_format(format).layout
    assert layout, "the experts of any other format are cuts"
    parts = named_parts(layout, weight)
    products = _products(layout, x, parts, contiguous(ids.long().reshape(-1, 1)))
    products = products.view(*ids.shape, parts.values.shape[1])
    products = products if parts.row_scales is None else products * parts.row_scales[ids]
    return add_up(products.to(x.dtype), shares)


def _products(layout: PackedLayout, x: Tensor, parts: Parts, ids: Tensor | None) -> Tensor:
    rows = parts.values.shape[:-1].numel()
    values, scales, zeros = [None if each is None else contiguous(each).view(rows, -1) for each in parts[:3]]
    kinds = get_args(Element).index(layout.element), get_args(Scale).index(layout.scale)
    return torch.ops.aotc.packed_linear(
        float_rows(x), values, scales, zeros, ids, parts.values.shape[-2], *kinds
    )
