"""Triton kernels for packed linear layers of several rows."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import wait_for_earlier
from aotc.compiler.backend.gpu.kernels.widening import row_factors, widened_tile


@triton.jit
def tile_sums(
    weight, scales, zeros, row_scales, rows, sources, is_real, low, width,
    K: tl.constexpr, ELEMENT: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, E8M0: tl.constexpr,
    ZEROS: tl.constexpr, ROW_SCALED: tl.constexpr, SPAN: tl.constexpr, PAIRED: tl.constexpr,
    WAITS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Some `rows` of a weight times the inputs that start at `sources`, over `width` columns from `low` on.
    # The weight is the left operand, which tensor cores can take from the registers where it is widened.
    sums = tl.zeros([rows.shape[0], sources.shape[0]], tl.float32)
    for offset in range(0, width, BLOCK_K):
        column = tl.multiple_of(low + offset, BLOCK_K)
        k = column + tl.arange(0, BLOCK_K)[:, None]
        is_read = is_real[None, :] if K % BLOCK_K == 0 else is_real[None, :] & (k < K)
        inputs = tl.load(sources[None, :] + k, is_read, 0.0)
        wide = widened_tile(
            weight, scales, zeros, rows, column, inputs.dtype,
            ELEMENT, STORED, GROUP, SPAN, E8M0, ZEROS, PAIRED, BLOCK_K,
        )  # fmt: skip
        sums = tl.dot(wide, inputs, sums, input_precision="ieee")
        if WAITS:
            # Hopper's products run in the background. Triton 3.6 lets the next step overwrite the registers
            # that they are still reading, unless this step uses their result.
            sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums * row_factors(scales, row_scales, rows, ELEMENT, GROUP, E8M0, ROW_SCALED)[:, None]


@triton.jit
def tile_products(
    weight,
    scales,
    zeros,
    row_scales,
    x,
    out,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    E8M0: tl.constexpr,
    ZEROS: tl.constexpr,
    ROW_SCALED: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRED: tl.constexpr,
    OVERLAP: tl.constexpr,
    WAITS: tl.constexpr,
    PART: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes some outputs of one tile of tokens. It sums over one PART of the columns, and `out` has a
    # matrix for each part. Neighbouring blocks share their larger operand.
    ready = wait_for_earlier(OVERLAP)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (n if N % BLOCK_N == 0 else tl.minimum(n, N - 1)).to(tl.int64)
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_real, token, low = token < tokens, token.to(tl.int64), tl.program_id(2) * PART
    sums = tile_sums(
        weight, scales, zeros, row_scales, rows, x + ready + token * K, is_real, low,
        tl.minimum(PART, K - low), K, ELEMENT, STORED, GROUP, E8M0, ZEROS, ROW_SCALED, SPAN, PAIRED, WAITS,
        BLOCK_K,
    )  # fmt: skip
    places = (tl.program_id(2).to(tl.int64) * tokens + token[None, :]) * N + n[:, None]
    tl.store(out + places, sums.to(out.dtype.element_ty), (n < N)[:, None] & is_real[None, :])


@triton.jit
def widen_weight(
    weight,
    scales,
    zeros,
    row_scales,
    x,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    E8M0: tl.constexpr,
    ZEROS: tl.constexpr,
    ROW_SCALED: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # The whole matrix as floats, for cuBLAS. Without `x`, Inductor would widen all of a piece's at once.
    start = tl.program_id(0) % tl.cdiv(K, BLOCK_K) * BLOCK_K
    n = tl.program_id(0) // tl.cdiv(K, BLOCK_K) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, k = tl.minimum(n, N - 1).to(tl.int64), start + tl.arange(0, BLOCK_K)[None, :]
    DTYPE: tl.constexpr = out.dtype.element_ty
    wide = widened_tile(
        weight, scales, zeros, rows, start, DTYPE, ELEMENT, STORED, GROUP, SPAN, E8M0, ZEROS, PAIRED, BLOCK_K
    )
    if GROUP == 0 or ROW_SCALED:
        factors = row_factors(scales, row_scales, rows, ELEMENT, GROUP, E8M0, ROW_SCALED)
        wide = (wide.to(tl.float32) * factors[:, None]).to(DTYPE)
    tl.store(out + rows[:, None] * K + k, wide, (n < N)[:, None] & (k < K))
