"""Makes up packed weights for a check. Only a format's `pack` knows which values its tensors may hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.compiler.check.repeated import repeated
from aotc.ir.expr import evaluate
from aotc.ir.plan import Op, Ref, TensorType, leaves
from aotc.ops.dispatch import find_dtype
from aotc.ops.library import EXPERT_LINEAR, LOWERED
from aotc.quant.format import find_format
from aotc.quant.operators import quantize

# So many rows are packed and then repeated, or so many experts if a format's rows cannot be joined.
_ROWS, _EXPERTS = 251, 3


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
