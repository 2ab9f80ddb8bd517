"""A Triton kernel that adds the parts of a linear layer's result to a residual, and takes the RMS norm."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.heads import load_parts
from aotc.compiler.backend.gpu.kernels.waiting import prefetch_row, start_next, wait


@triton.jit
def sum_norm(
    parts,
    residual,
    gain,
    total,
    normed,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # A block has one row, and issues all its loads at once.
    column = tl.arange(0, BLOCK)
    places, is_real = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    prefetch_row(gain, SIZE, BLOCK, OVERLAP)
    wait(OVERLAP)
    start_next(OVERLAP)
    gains = tl.load(gain + column, is_real, 0.0).to(tl.float32)
    values = tl.load(residual + places, is_real, 0.0).to(tl.float32)
    rounded = (values + load_parts(parts + places, is_real, PARTS, SIZE)).to(total.dtype.element_ty)
    tl.store(total + places, rounded, is_real)
    values = rounded.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON)
    tl.store(normed + places, (values * factor * gains).to(normed.dtype.element_ty), is_real)
