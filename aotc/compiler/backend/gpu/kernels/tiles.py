"""Triton kernels for packed and routed linear layers of several rows. Pairs are as in `linear.py`."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import wait_for_earlier
from aotc.compiler.backend.gpu.kernels.widening import row_factors, widened_tile


@triton.jit
def group_pairs(ids, order, bounds, pairs, BLOCK: tl.constexpr):
    # A counting sort, with a block for each expert. `bounds` gets the start and stop of its part of `order`.
    expert = tl.program_id(0)
    start = tl.zeros([], tl.int32)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        start += tl.sum((tl.load(ids + pair, pair < pairs, expert) < expert).to(tl.int32), 0)
    stop = start
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        own = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(order + stop + tl.cumsum(own, 0) - 1, pair, own != 0)
        stop += tl.sum(own, 0)
    tl.store(bounds + 2 * expert, start)
    tl.store(bounds + 2 * expert + 1, stop)


@triton.jit
def tile_products(
    weight,
    scales,
    zeros,
    row_scales,
    x,
    order,
    bounds,
    out,
    pairs,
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
    FAN: tl.constexpr,
    ROUTED: tl.constexpr,
    OVERLAP: tl.constexpr,
    PART: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes some outputs of one tile of tokens, or of all the pairs of one expert: none, if unchosen.
    # It sums over one PART of the columns, and `out` has a matrix for each part.
    own, tile = tl.program_id(1 if ROUTED else 0), tl.program_id(0 if ROUTED else 1)
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(n, N - 1).to(tl.int64)
    ready = wait_for_earlier(OVERLAP)
    x += ready
    if ROUTED:
        rows += own * N
        start, stop = tl.load(bounds + ready + 2 * own), tl.load(bounds + ready + 2 * own + 1)
    else:
        start = own * BLOCK_M
        stop = start + 1
    low = tl.program_id(2) * PART
    out += tl.program_id(2).to(tl.int64) * pairs * N
    for first in range(start, stop, BLOCK_M):
        pair = first + tl.arange(0, BLOCK_M)
        is_real = pair < (stop if ROUTED else pairs)
        if ROUTED:
            pair = tl.load(order + pair, is_real, 0)
        pair = pair.to(tl.int64)
        # The weight is the left operand, which tensor cores can take from the registers where it is widened.
        sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for column in range(low, tl.minimum(low + PART, K), BLOCK_K):
            k = tl.multiple_of(column, BLOCK_K) + tl.arange(0, BLOCK_K)[:, None]
            is_read = is_real[None, :] if K % BLOCK_K == 0 else is_real[None, :] & (k < K)
            inputs = tl.load(x + (pair // FAN)[None, :] * K + k, is_read, 0.0)
            wide = widened_tile(
                weight,
                scales,
                zeros,
                rows,
                column,
                inputs.dtype,
                ELEMENT,
                STORED,
                GROUP,
                SPAN,
                E8M0,
                ZEROS,
                PAIRED,
                BLOCK_K,
            )
            sums = tl.dot(wide, inputs, sums, input_precision="ieee")
        sums *= row_factors(scales, row_scales, rows, ELEMENT, GROUP, E8M0, ROW_SCALED)[:, None]
        written = (n < N)[:, None] & is_real[None, :]
        tl.store(out + pair[None, :] * N + n[:, None], sums.to(out.dtype.element_ty), written)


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
