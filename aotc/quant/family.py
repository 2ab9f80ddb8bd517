"""Makes the `WeightFormat` of any `PackedLayout`, and so of each value that `--quantize` has built in."""

import functools
from dataclasses import replace
from functools import partial

from aotc.quant.format import PackedTensor, WeightFormat
from aotc.quant.layout import NAMED, PackedLayout
from aotc.quant.packing import dequantize, part_types
from aotc.quant.rounding import round_weight

GPU_KERNELS = "aotc.compiler.backend.gpu.linears:GpuLinears"
# By the bits of an element.
_TOLERANCES = {8: 0.15, 4: 0.6}


@functools.cache
def layout_format(layout: PackedLayout) -> WeightFormat:
    """The format that keeps weights in `layout`."""
    return WeightFormat(
        tensors=partial(_tensors, layout),
        pack=partial(round_weight, layout),
        dequantize=partial(dequantize, layout),
        tolerance=_TOLERANCES[layout.bits],
        column_step=layout.width(1),
        kernels={"cuda": GPU_KERNELS},
        layout=layout,
    )


def _tensors(layout: PackedLayout, outputs: int, inputs: int) -> list[PackedTensor]:
    return [PackedTensor(*found) for found in part_types(layout, outputs, inputs).values()]


INT8 = layout_format(NAMED["int8"])
FP8 = layout_format(NAMED["fp8"])
# A small model spends much of a step on its head, and loses much by a head of 4 bits.
INT4 = replace(layout_format(NAMED["int4"]), tied_head="int8")
