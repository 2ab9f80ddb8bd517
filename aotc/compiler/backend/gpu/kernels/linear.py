"""Triton kernels for linear layers that have one row, or weights that are quantized or chosen by token.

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
def _wait_for_earlier(OVERLAP: tl.constexpr):
    # Gives 0 once the kernel before this one has ended: see overlap.py. Adding it to a pointer keeps the load
    # after the wait. An impure instruction would too, but torch would then copy every argument.
    zero = 0
    if OVERLAP:
        wait: tl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;"
        zero = tl.inline_asm_elementwise(wait, "=r", [], dtype=tl.int32, is_pure=True, pack=1) * 16
    return zero


@triton.jit
def _run_sums(terms, RUN: tl.constexpr):
    # A thread adds up its own terms, so threads meet only once, at the end.
    return tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // RUN, RUN]), 2)


@triton.jit
def _add_products(
    sums, squares, values, x, gain, k, K: tl.constexpr, NORMED: tl.constexpr, RUN: tl.constexpr
):
    inputs = tl.load(x + k, k < K, 0.0).to(tl.float32)
    if NORMED:
        squares += _run_sums(inputs * inputs, RUN)
        inputs *= tl.load(gain + k, k < K, 0.0).to(tl.float32)
    return sums + _run_sums(_to_float(values) * inputs, RUN), squares


@triton.jit
def row_products(
    weight,
    x,
    scale,
    ids,
    bias,
    gain,
    added,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    FAN: tl.constexpr,
    SCALED: tl.constexpr,
    ROUTED: tl.constexpr,
    BIASED: tl.constexpr,
    NORMED: tl.constexpr,
    EPSILON: tl.constexpr,
    GATE: tl.constexpr,
    ADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes a few outputs of one pair. With a GATE, 1 for SiLU or 2 for GELU, an output takes a row
    # from each half of the weight.
    PARTS: tl.constexpr = 2 if GATE else 1
    OUTPUTS: tl.constexpr = N // PARTS
    pair = tl.program_id(1)
    first = tl.program_id(0) * (BLOCK_N // PARTS)
    place = tl.arange(0, BLOCK_N)
    rows = (tl.minimum(first + place // PARTS, OUTPUTS - 1) + place % PARTS * OUTPUTS).to(tl.int64)
    n = first + tl.arange(0, BLOCK_N // PARTS)
    if ROUTED:
        rows += tl.load(ids + _wait_for_earlier(OVERLAP) + pair) * N

    # A thread loads as many weights at once as it does inputs, or they would be passed between threads.
    RUN: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    k = tl.max_contiguous(tl.arange(0, BLOCK_K), RUN)[None, :]
    values = tl.load(weight + rows[:, None] * K + k, k < K, 0.0, eviction_policy="evict_first")
    ready = _wait_for_earlier(OVERLAP)
    x += ready + pair // FAN * K
    if NORMED:
        gain += ready
    if ADDED:
        other = tl.load(added + ready + n, n < OUTPUTS, 0.0).to(tl.float32)
    sums, squares = tl.zeros([BLOCK_N, BLOCK_K // RUN], tl.float32), tl.zeros([1, BLOCK_K // RUN], tl.float32)
    sums, squares = _add_products(sums, squares, values, x, gain, k, K, NORMED, RUN)
    for start in tl.range(BLOCK_K, K, BLOCK_K, loop_unroll_factor=8):
        k = tl.max_contiguous(start + tl.arange(0, BLOCK_K), RUN)[None, :]
        values = tl.load(weight + rows[:, None] * K + k, k < K, 0.0, eviction_policy="evict_first")
        sums, squares = _add_products(sums, squares, values, x, gain, k, K, NORMED, RUN)

    result = tl.sum(sums, 1)
    if NORMED:
        result *= tl.rsqrt(tl.sum(squares) / K + EPSILON)
    if SCALED:
        result *= tl.load(scale + ready + rows)
    if BIASED:
        result += tl.load(bias + ready + rows).to(tl.float32)
    if GATE:
        gate, value = tl.split(tl.reshape(result, [BLOCK_N // 2, 2]))
        slope = 1.0 if GATE == 1 else 1.5957691216057308 * (1.0 + 0.044715 * gate * gate)
        result = gate * tl.sigmoid(gate * slope) * value
    if ADDED:
        result += other
    tl.store(out + pair * OUTPUTS + n, result.to(out.dtype.element_ty), n < OUTPUTS)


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
