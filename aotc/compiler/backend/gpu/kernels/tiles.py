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
def _find_tile(bounds, tile, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    # Each expert's pairs are cut into tiles. A tile's expert and its part of `order`, if it exists.
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    start = tl.load(bounds + 2 * expert, expert < EXPERTS, 0)
    stop = tl.load(bounds + 2 * expert + 1, expert < EXPERTS, 0)
    tiles = tl.cdiv(stop - start, BLOCK_M)
    number = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = ((number >= 0) & (number < tiles)).to(tl.int32)
    return tl.sum(is_own * expert), tl.sum(is_own * (start + number * BLOCK_M)), tl.sum(is_own * stop)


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
    EXPERTS: tl.constexpr,
    OVERLAP: tl.constexpr,
    WAITS: tl.constexpr,
    PART: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes some outputs of one tile of pairs, which have the same expert. It sums over one PART of
    # the columns, and `out` has a matrix for each part. Neighbouring blocks share their larger operand.
    ready = wait_for_earlier(OVERLAP)
    if EXPERTS:
        tile, outputs = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
        expert, start, stop = _find_tile(bounds + ready, tile, EXPERTS, BLOCK_M)
        if start == stop:
            return
    else:
        outputs, expert, start, stop = tl.program_id(1), 0, tl.program_id(0) * BLOCK_M, pairs
    n = outputs * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = (expert * N + (n if N % BLOCK_N == 0 else tl.minimum(n, N - 1))).to(tl.int64)
    pair = start + tl.arange(0, BLOCK_M)
    is_real = pair < stop
    if EXPERTS:
        pair = tl.load(order + pair, is_real, 0)
    pair = pair.to(tl.int64)

    # The weight is the left operand, which tensor cores can take from the registers where it is widened.
    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    low = tl.program_id(2) * PART
    for offset in range(0, tl.minimum(PART, K - low), BLOCK_K):
        column = tl.multiple_of(low + offset, BLOCK_K)
        k = column + tl.arange(0, BLOCK_K)[:, None]
        is_read = is_real[None, :] if K % BLOCK_K == 0 else is_real[None, :] & (k < K)
        inputs = tl.load(x + ready + (pair // FAN)[None, :] * K + k, is_read, 0.0)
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
        if WAITS:
            # Hopper's products run in the background. Triton 3.6 lets the next step overwrite the registers
            # that they are still reading, unless this step uses their result.
            sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    sums *= row_factors(scales, row_scales, rows, ELEMENT, GROUP, E8M0, ROW_SCALED)[:, None]
    places = (tl.program_id(2).to(tl.int64) * pairs + pair[None, :]) * N + n[:, None]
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
