"""How a GPU kernel is told the type of a weight's elements, which the check of a graph reads back."""

from aotc.quant.layout import Element

# The constant `ELEMENT` is a place in this list. `None` is a plain weight.
ELEMENTS: tuple[Element | None, ...] = (None, "int8", "e4m3", "int4", "e2m1")
