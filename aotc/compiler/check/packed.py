"""Makes up packed weights for a check. Only a format's `pack` knows which values its tensors may hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from aotc.compiler.check.repeated import repeated
from aotc.ir.expr import evaluate
from aotc.ir.plan import Op, Ref, TensorType, leaves
from aotc.ops.dispatch import find_dtype
from aotc.ops.library import EXPERT_LINEAR, LOWERED, QUANTIZED_LINEAR
from aotc.quant.format import find_format
from aotc.quant.layout import Element, PackedLayout, Scale
from aotc.quant.operators import quantize
from aotc.quant.packing import rounded_activations

# So many rows are packed and then repeated, or so many experts if a format's rows cannot be joined.
_ROWS, _EXPERTS = 251, 3
_BAND = 32


@dataclass(frozen=True)
class PackedWeight:
    """The inputs of a piece that together hold one weight."""

    names: tuple[str, ...]
    format: str
    has_experts: bool

    def make(
        self, types: Mapping[str, TensorType], seed: int, positive: bool, device: torch.device
    ) -> dict[str, Tensor]:
        """Its tensors by name, for a weight that leaves activations at their size."""
        shapes = [[evaluate(size, {}) for size in types[name].shape] for name in self.names]
        leading = shapes[0][: 2 if self.has_experts else 1]
        if find_format(self.format).column_step:
            rows = [min(math.prod(leading), _ROWS)]
            blank = [[1, *shape[len(leading) :]] for shape in shapes]
        elif self.has_experts:
            rows, blank = [min(leading[0], _EXPERTS), leading[1]], [shape[1:] for shape in shapes]
        else:
            rows, blank = leading, shapes
        inputs = self._inputs(blank, [types[name].dtype for name in self.names])
        generator = torch.Generator().manual_seed(seed)
        # Rows differ in size, so that code which takes another row's scale is seen to be wrong.
        weight = torch.randn(*rows, inputs, generator=generator)
        weight *= torch.randn(*rows, 1, generator=generator) * inputs**-0.5
        # So do the columns of a row, for code which takes another group's scale.
        weight *= (
            torch.rand(-(-inputs // _BAND), generator=generator).add_(0.5).repeat_interleave(_BAND)[:inputs]
        )
        packed = quantize(weight.abs_() if positive else weight, self.format)
        return {
            name: repeated(tensor.flatten(), shape, device)
            for name, tensor, shape in zip(self.names, packed, shapes, strict=True)
        }

    def _inputs(self, shapes: Sequence[Sequence[int]], dtypes: Sequence[str]) -> int:
        """The width of the matrix that tensors of these shapes hold."""
        zeros = [torch.zeros(s, dtype=find_dtype(dtype)) for s, dtype in zip(shapes, dtypes, strict=True)]
        return find_format(self.format).dequantize(*zeros).shape[1]


def packed_weight(step: Op) -> PackedWeight | None:
    """The packed weight that `step` multiplies by, if there is one."""
    if step.op not in LOWERED or not isinstance(format := step.args[2], str):
        return None
    names = tuple(leaf.name for leaf in leaves(step.args[1]) if isinstance(leaf, Ref))
    return PackedWeight(names, format, step.op == EXPERT_LINEAR)


def may_round(step: Op) -> bool:
    """Whether the format of `step` asks for FP8 activations, which code may round or leave as they are."""
    weight = packed_weight(step) if step.op == QUANTIZED_LINEAR else None
    layout = weight and find_format(weight.format).layout
    return bool(layout and layout.activations)


def rounded_linear(x: Tensor, weight: Sequence[Tensor], format: str, bias: Tensor | None) -> Tensor:
    """`quantized_linear` as code computes it that rounds activations wherever it can."""
    layout = find_format(format).layout
    if layout and x.itemsize == 2 and layout.can_round(len(weight[0]), x.shape[-1]):
        x = rounded_activations(layout, x, weight).to(x.dtype)
    return torch.ops.aotc.quantized_linear(x, weight, format, bias)


def packed_linear_as_step(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    ids: Tensor | None,
    outputs: int,
    element: int,
    scale: int,
) -> Tensor:
    """Stands in for the CPU's kernel, with the operators that steps use."""
    layout = PackedLayout(get_args(Element)[element], None, get_args(Scale)[scale], zeros is not None)
    key = replace(layout, group=values.shape[1] * 8 // layout.bits // scales.shape[1]).key
    weight = [tensor for tensor in (values, scales, zeros) if tensor is not None]
    if ids is None:
        return torch.ops.aotc.quantized_linear(x, weight, key, None)
    weight = [tensor.unflatten(0, (-1, outputs)) for tensor in weight]
    return torch.ops.aotc.expert_linear(x, weight, key, ids.view(len(x), -1), None, False).flatten(0, 1)


def first_columns(weight: Sequence[Tensor], format: str, columns: int, has_experts: bool) -> Sequence[Tensor]:
    """The part of `weight` that holds at least its first `columns`, or all of it if it cannot be sliced."""
    step = find_format(format).column_step
    if step is None:
        return weight
    kept, dim = find_format(format).tensors(1, math.ceil(columns / step) * step), 2 if has_experts else 1
    return [
        tensor.narrow(dim, 0, min(part.shape[1], tensor.shape[dim])) if tensor.dim() > dim else tensor
        for tensor, part in zip(weight, kept, strict=True)
    ]
