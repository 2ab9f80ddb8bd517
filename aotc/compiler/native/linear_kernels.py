"""Triton kernels for linear layers whose weights are quantized, chosen by token, or both.

Weights are widened in registers, so memory is read once and nothing the size of a weight is written. A pair
is one token with one of its experts; without experts it is a token. `FAN` pairs share each row of `x`.
"""

import triton
import triton.language as tl


@triton.jit
def _to_float(values):
    if values.dtype == tl.int8:
        # The conversion instruction is too slow to keep up with memory. Adding to the bits of 1.5 * 2**23,
        # where floats are 1 apart, gives the same number.
        wide = (values.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def row_products(
    x,
    weight,
    scale,
    ids,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN: tl.constexpr,
    SCALED: tl.constexpr,
    ROUTED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes a few outputs of one pair.
    pair = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(n, N - 1).to(tl.int64)
    if ROUTED:
        rows += tl.load(ids + pair) * N
    # A thread loads as many weights at once as it does inputs, or they would be passed between threads.
    # It adds up its own products, so threads meet only once, at the end.
    RUN: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    sums = tl.zeros([BLOCK_N, BLOCK_K // RUN], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = tl.max_contiguous(start + tl.arange(0, BLOCK_K), RUN)[None, :]
        values = tl.load(weight + rows[:, None] * K + k, k < K, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + pair // FAN * K + k, k < K, 0.0).to(tl.float32)
        sums += tl.sum(tl.reshape(_to_float(values) * inputs, [BLOCK_N, BLOCK_K // RUN, RUN]), 2)
    result = tl.sum(sums, 1)
    if SCALED:
        result *= tl.load(scale + rows)
    tl.store(out + pair * N + n, result.to(out.dtype.element_ty), n < N)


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
    x,
    weight,
    scale,
    order,
    bounds,
    out,
    pairs,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN: tl.constexpr,
    SCALED: tl.constexpr,
    ROUTED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes some outputs of one tile of tokens, or of all the pairs of one expert: none, if unchosen.
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(n, N - 1).to(tl.int64)
    if ROUTED:
        rows += tl.program_id(0) * N
        start = tl.load(bounds + 2 * tl.program_id(0))
        stop = tl.load(bounds + 2 * tl.program_id(0) + 1)
    else:
        start = tl.program_id(0) * BLOCK_M
        stop = tl.minimum(start + BLOCK_M, pairs)
    for first in range(start, stop, BLOCK_M):
        place = first + tl.arange(0, BLOCK_M)
        pair = tl.minimum(place, stop - 1)
        if ROUTED:
            pair = tl.load(order + pair)
        pair = pair.to(tl.int64)
        # The weight is the left operand, which tensor cores can take from the registers where it is widened.
        sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for column in range(0, K, BLOCK_K):
            k = column + tl.arange(0, BLOCK_K)
            values = tl.load(weight + rows[:, None] * K + k[None, :], k[None, :] < K, 0.0)
            inputs = tl.load(x + (pair // FAN)[None, :] * K + k[:, None], k[:, None] < K, 0.0)
            sums = tl.dot(values.to(inputs.dtype), inputs, sums, input_precision="ieee")
        if SCALED:
            sums *= tl.load(scale + rows)[:, None]
        written = (n < N)[:, None] & (place < stop)[None, :]
        tl.store(out + pair[None, :] * N + n[:, None], sums.to(out.dtype.element_ty), written)
