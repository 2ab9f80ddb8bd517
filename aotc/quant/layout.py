"""The one family of layouts in which weights are kept, whatever checkpoint or option they came from.

    w[n, k] = (element(code[n, k]) - zero[n, k // group]) * scale[n, k // group] * row_scale[n]

A layout's key is the name of its weight format, and bundles store it. `aotc.quant.packing` has its tensors.
"""

import math
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

Element: TypeAlias = Literal["int4", "int8", "e4m3", "e2m1"]
Scale: TypeAlias = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]
Activations: TypeAlias = Literal["row", "group", "static"]

# 4-bit codes are kept in runs of so many columns, as eight little-endian 16-bit words. Nibble i of word j
# holds column 8 * i + j, so one shift and one mask give eight neighbouring columns.
RUN = 32
ACTIVATION_GROUP = 128
_KEY = re.compile(
    r"(int4|int8|e4m3|e2m1)-(?:row|g([1-9]\d{0,8}))-(float32|float16|bfloat16|e4m3|e8m0)"
    r"(-zeros)?(-rowscale)?(?:-x(row|group|static))?"
)


@dataclass(frozen=True)
class PackedLayout:
    """How a matrix is kept. Each `group` of a row's columns has a scale. With `None`, the whole row has one.

    - Only integers may have `zeros`. Without them, the zero is 8 for int4, whose codes are 0 to 15, else 0.
    - `row_scale` adds a float32 factor for each row.
    - `activations` lets a kernel round its input to e4m3, though none has to. The scale is found for each
      `row` of the input or each `group` of `ACTIVATION_GROUP` columns, or is `static` and stored.
    """

    element: Element
    group: int | None = None
    scale: Scale = "float32"
    zeros: bool = False
    row_scale: bool = False
    activations: Activations | None = None

    @property
    def key(self) -> str:
        """Its name as a weight format, such as `fp8` or `int4-g128-float16-zeros`."""
        for name, layout in NAMED.items():
            if layout == self:
                return name
        flags = {"zeros": self.zeros, "rowscale": self.row_scale}
        words = [self.element, f"g{self.group}" if self.group else "row", self.scale]
        words += [word for word, is_set in flags.items() if is_set]
        return "-".join([*words, f"x{self.activations}"] if self.activations else words)

    @property
    def bits(self) -> int:
        """The size of an element."""
        return 4 if self.element in ("int4", "e2m1") else 8

    @property
    def is_integer(self) -> bool:
        """Whether its elements are evenly spaced."""
        return self.element in ("int4", "int8")

    def width(self, inputs: int) -> int:
        """The columns that are kept for so many inputs: whole groups, and whole runs."""
        step = math.lcm(self.group or 1, RUN if self.bits == 4 else 1)
        return -(-inputs // step) * step

    def can_round(self, outputs: int, inputs: int) -> bool:
        """Whether a linear layer of this size may round its activations: cuBLAS has FP8 products for it."""
        if self.element != "e4m3" or not self.activations or outputs % 16:
            return False
        if self.group is None:
            return self.activations != "group" and inputs % 16 == 0
        is_in_blocks = self.group == ACTIVATION_GROUP and self.activations == "group"
        return is_in_blocks and inputs % ACTIVATION_GROUP == 0 and outputs % ACTIVATION_GROUP == 0


# The layouts that `--quantize` offers.
NAMED = {
    "int8": PackedLayout("int8"),
    "fp8": PackedLayout("e4m3"),
    "int4": PackedLayout("int4", 32, "bfloat16"),
}


def read_key(key: str) -> PackedLayout | None:
    """The layout that has this key, if one does."""
    if key in NAMED:
        return NAMED[key]
    match = _KEY.fullmatch(key)
    if not match:
        return None
    element, group, scale, zeros, row_scale, activations = match.groups()
    flags = bool(zeros), bool(row_scale)
    layout = PackedLayout(element, int(group) if group else None, scale, *flags, activations)  # type: ignore[arg-type]
    return layout if layout.is_integer or not layout.zeros else None
