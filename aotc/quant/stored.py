"""Chooses the layout in which to keep a weight that a checkpoint has quantized."""

import math
from typing import cast

from aotc.ir.expr import evaluate
from aotc.ir.plan import Weight
from aotc.ir.specs.packing import EXPONENTS, Scheme
from aotc.quant.layout import ACTIVATION_GROUP, PackedLayout, Scale


def input_dim(weight: Weight) -> int:
    """The dimension of a packed weight that has its inputs."""
    assert weight.packing is not None
    return len(weight.type.shape) - (2 if weight.packing.transposed else 1)


def columns_of(weight: Weight) -> tuple[range, int]:
    """The inputs that a rank reads of a packed weight, and how many there are in all."""
    dim = input_dim(weight)
    columns = every = range(evaluate(weight.type.shape[dim], {}))
    for along, start, stop in weight.slices:
        if along == dim:
            columns = columns[start:stop]
    return columns, len(every)


def layout_of(scheme: Scheme, columns: range, inputs: int, dtype: str) -> PackedLayout:
    """The layout that holds these columns of a matrix, for a model that computes in `dtype`."""
    group = scheme.block[1] if 0 < scheme.block[1] < inputs else None
    if group:
        # Where a slice cuts a group, each scale is repeated for smaller groups.
        group = math.gcd(group, columns.start, columns.stop % inputs)
    activations = scheme.activations
    if activations == "group" and (group or 0) % ACTIVATION_GROUP:
        activations = None
    return PackedLayout(
        scheme.element,
        group,
        _scale(scheme, dtype if group else "float32"),
        zeros=scheme.zeros is not None,
        row_scale=scheme.tensor_scale is not None,
        activations=activations,
    )


def _scale(scheme: Scheme, dtype: str) -> Scale:
    stored = scheme.scales.dtypes
    if stored == EXPONENTS:
        return "e8m0"
    if stored == ("float8_e4m3fn",):
        return "e4m3"
    if scheme.element == "e4m3" or dtype == "float32":
        return "float32"
    # A build cannot see the scales. A library keeps them in the model's dtype, unless it prefers float16.
    return "float16" if stored[0] == "float16" else cast(Scale, dtype)
