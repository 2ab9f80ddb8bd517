"""Describes a weight to the kernels: its tensors, and its layout as the constants of `widening.py`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.compiler.backend.compat.any_size import contiguous
from aotc.compiler.element_numbers import ELEMENTS
from aotc.quant.layout import PackedLayout
from aotc.quant.packing import named_parts

HOPPER = (9, 0)
FIRST_WITH_FP8 = (8, 9)
_FIRST_WITH_PAIRS = (8, 0)


@dataclass(frozen=True)
class Stored:
    """The `tensors` of a matrix of so many `inputs`, or of one for each expert. Plain ones have no layout."""

    tensors: Sequence[Tensor]
    layout: PackedLayout | None
    inputs: int

    @property
    def outputs(self) -> int:
        """The rows of one matrix."""
        return self.tensors[0].shape[-2]

    @property
    def experts(self) -> int:
        """How many matrices there are."""
        return math.prod(self.tensors[0].shape[:-2])

    @property
    def bits(self) -> int:
        """The size of an element."""
        return self.layout.bits if self.layout else 8 * self.tensors[0].element_size()

    @property
    def capability(self) -> tuple[int, int]:
        """That of the target. Triton's interpreter has none of a GPU's own instructions."""
        return torch.cuda.get_device_capability() if self.tensors[0].is_cuda else (0, 0)

    def arguments(self) -> list[Tensor | None]:
        """The first four of every kernel: `weight`, `scales`, `zeros` and `row_scales`."""
        if self.layout is None:
            return [flat(self.tensors[0]), None, None, None]
        values, *others = named_parts(self.layout, self.tensors)[:4]
        assert values is not None
        if self.layout.element == "e4m3" and self.capability < FIRST_WITH_FP8:
            values = values.view(torch.int8)
        return [flat(tensor) for tensor in (values, *others)]

    def constants(self) -> dict[str, int]:
        """Those that every kernel takes."""
        layout = self.layout or PackedLayout("int8")
        width = self.tensors[0].shape[-1] * (2 if self.bits == 4 else 1)
        # A row's one scale is applied to its sum, but its one zero point must meet every column.
        group = layout.group or (1 << width.bit_length() if layout.zeros else 0)
        flags = {"E8M0": layout.scale == "e8m0", "ZEROS": layout.zeros, "ROW_SCALED": layout.row_scale}
        sizes = {"N": self.outputs, "K": self.inputs, "STORED": width, "GROUP": group}
        element = ELEMENTS.index(layout.element if self.layout else None)
        return {**sizes, "ELEMENT": element, **{name: int(flag) for name, flag in flags.items()}}

    def tile_constants(self, dtype: torch.dtype, columns: int) -> dict[str, int]:
        """With those of a kernel that widens so many `columns` at a time to `dtype`."""
        constants = self.constants()
        has_pairs = self.capability >= _FIRST_WITH_PAIRS and dtype.itemsize == 2
        is_paired = has_pairs and self.layout is not None and constants["STORED"] % 2 == 0
        span = math.gcd(constants["GROUP"], columns)
        return constants | {"SPAN": span, "PAIRED": int(is_paired), "BLOCK_K": columns}


def flat(tensor: Tensor | None) -> Tensor | None:
    """Inductor may pad the rows of a tensor that it lays out, so the kernels are given flat ones."""
    return None if tensor is None else contiguous(tensor).view(-1)
