"""Triton kernels for a linear layer of one row, or of a few pairs that each have their own expert.

Weights are widened in registers, so memory is read once and nothing the size of a weight is written. A pair
is one token with one of its experts; without experts it is a token. `FAN` pairs share each row of `x`.
"""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.waiting import start_next
from aotc.compiler.backend.gpu.kernels.widening import (
    INT4,
    boosted,
    load_raw,
    raw_floats,
    remainder,
    row_factors,
    scale_floats,
)

GATES = (None, "silu", "gelu")  # by the value of the constant GATE


@triton.jit
def wait_for_earlier(OVERLAP: tl.constexpr):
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
def _load_row(row, start, K: tl.constexpr, OWN: tl.constexpr, BLOCK_K: tl.constexpr):
    # A thread loads the inputs of its OWN columns, 16 bytes at a time, so that none passes between threads.
    RUN: tl.constexpr = min(OWN, 128 // row.dtype.element_ty.primitive_bitwidth)
    THREADS: tl.constexpr = BLOCK_K // OWN
    place = tl.arange(0, BLOCK_K)
    k = start + place // RUN % THREADS * OWN + place // (RUN * THREADS) * RUN + place % RUN
    runs = tl.reshape(tl.load(row + k, k < K, 0.0), [OWN // RUN, THREADS, RUN])
    return tl.reshape(tl.permute(runs, [1, 0, 2]), [1, BLOCK_K]).to(tl.float32)


@triton.jit
def _load_spans(
    tensor, rows, start, STORED: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, BLOCK_K: tl.constexpr
):
    # A scale or a zero point for each span. A flat load gives them to the threads that have those weights.
    GROUPS: tl.constexpr = (STORED + GROUP - 1) // GROUP
    SPANS: tl.constexpr = BLOCK_K // SPAN
    group = tl.minimum((start // SPAN + tl.arange(0, SPANS)) // (GROUP // SPAN), GROUPS - 1)
    places = tl.reshape(rows[:, None] * GROUPS + group[None, :], [rows.shape[0] * SPANS])
    return tl.reshape(tl.load(tensor + places, eviction_policy="evict_first"), [rows.shape[0], SPANS])


@triton.jit
def rows_for(first, N: tl.constexpr, PARTS: tl.constexpr, BLOCK_N: tl.constexpr):
    # The rows of the outputs from `first` on. With a gate, an output takes one from each half of the weight.
    place = tl.arange(0, BLOCK_N)
    rows = tl.cast(first, tl.int64) + place // PARTS
    if N % BLOCK_N != 0:
        rows = tl.minimum(rows, N // PARTS - 1)
    return rows + place % PARTS * (N // PARTS)


@triton.jit
def opened(gate, GATE: tl.constexpr):
    slope = 1.0 if GATE == 1 else 1.5957691216057308 * (1.0 + 0.044715 * gate * gate)
    return gate * tl.sigmoid(gate * slope)


@triton.jit
def _gated(result, GATE: tl.constexpr):
    if GATE:
        gate, value = tl.split(tl.reshape(result, [result.shape[0] // 2, 2]))
        result = opened(gate, GATE) * value
    return result


@triton.jit
def row_products(
    weight,
    scales,
    zeros,
    row_scales,
    x,
    ids,
    bias,
    gain,
    added,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    E8M0: tl.constexpr,
    ZEROS: tl.constexpr,
    ROW_SCALED: tl.constexpr,
    FAN: tl.constexpr,
    ROUTED: tl.constexpr,
    BIASED: tl.constexpr,
    NORMED: tl.constexpr,
    EPSILON: tl.constexpr,
    GATE: tl.constexpr,
    ADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
    LEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes a few outputs of one pair. One that LEADS lets the next kernel start even before it waits.
    if LEADS:
        start_next(OVERLAP)
    PARTS: tl.constexpr = 2 if GATE else 1
    OUTPUTS: tl.constexpr = N // PARTS
    pair = tl.program_id(1)
    first = tl.program_id(0) * (BLOCK_N // PARTS)
    rows = rows_for(first, N, PARTS, BLOCK_N)
    n = first + tl.arange(0, BLOCK_N // PARTS)
    if ROUTED:
        rows += tl.load(ids + wait_for_earlier(OVERLAP) + pair) * N

    # A thread loads 16 bytes of a row, which hold its OWN columns. It scales the sum of each SPAN of them.
    OWN: tl.constexpr = 32 if ELEMENT >= INT4 else 128 // weight.dtype.element_ty.primitive_bitwidth
    SPAN: tl.constexpr = OWN if GROUP % OWN == 0 else GROUP & -GROUP
    sums = tl.zeros([BLOCK_N, BLOCK_K // SPAN], tl.float32)
    squares = tl.zeros([1, BLOCK_K // SPAN], tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        values = load_raw(weight, rows, tl.full([], start, tl.int32), ELEMENT, STORED, BLOCK_K, "evict_first")
        if GROUP:
            scale = _load_spans(scales, rows, start, STORED, GROUP, SPAN, BLOCK_K)
        if ZEROS:
            zero = _load_spans(zeros, rows, start, STORED, GROUP, SPAN, BLOCK_K)
        if start == 0:
            ready = wait_for_earlier(OVERLAP)
            if ADDED:
                other = tl.load(added + ready + n, n < OUTPUTS, 0.0).to(tl.float32)
        inputs = _load_row(x + ready + pair // FAN * K, start, K, OWN, BLOCK_K)
        if NORMED:
            squares += _run_sums(inputs * inputs, SPAN)
            inputs *= _load_row(gain + ready, start, K, OWN, BLOCK_K)
        part = _run_sums(raw_floats(values, ELEMENT) * boosted(inputs, ELEMENT), SPAN)
        if ZEROS:
            part -= zero.to(tl.float32) * (_run_sums(inputs, SPAN) * (1.0 / remainder(ELEMENT)))
        elif ELEMENT == INT4:
            part -= _run_sums(inputs, SPAN) * (8.0 / remainder(ELEMENT))
        if GROUP:
            part *= scale_floats(scale, E8M0)
        sums += part

    result = tl.sum(sums, 1) * remainder(ELEMENT)
    if NORMED:
        result *= tl.rsqrt(tl.sum(squares) / K + EPSILON)
    result *= row_factors(scales, row_scales, rows + ready, ELEMENT, GROUP, E8M0, ROW_SCALED)
    if BIASED:
        result += tl.load(bias + ready + rows).to(tl.float32)
    result = _gated(result, GATE)
    if ADDED:
        result += other
    tl.store(out + pair * OUTPUTS + n, result.to(out.dtype.element_ty), n < OUTPUTS)


@triton.jit
def _load_whole_rows(
    weight,
    scales,
    zeros,
    rows,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    values = load_raw(weight, rows, tl.zeros([], tl.int32), INT4, STORED, BLOCK_K, "evict_first")
    scale = _load_spans(scales, rows, 0, STORED, GROUP, 32, BLOCK_K)
    if ZEROS:
        return values, scale, _load_spans(zeros, rows, 0, STORED, GROUP, 32, BLOCK_K)
    else:
        return values, scale, tl.full(scale.shape, 8, tl.uint8)


@triton.jit
def tall_products(
    weight,
    scales,
    zeros,
    row_scales,
    x,
    ids,
    bias,
    gain,
    added,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    ELEMENT: tl.constexpr,
    STORED: tl.constexpr,
    GROUP: tl.constexpr,
    E8M0: tl.constexpr,
    ZEROS: tl.constexpr,
    ROW_SCALED: tl.constexpr,
    FAN: tl.constexpr,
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
    # As `row_products`, for one token and an int4 weight of many rows, each no wider than a block. There,
    # instructions are the limit. So a block prepares `x` once, and loads rows while it sums the ones before.
    PARTS: tl.constexpr = 2 if GATE else 1
    OUTPUTS: tl.constexpr = N // PARTS
    start, step = tl.program_id(0) * (BLOCK_N // PARTS), tl.num_programs(0) * (BLOCK_N // PARTS)
    values, scale, zero = _load_whole_rows(
        weight, scales, zeros, rows_for(start, N, PARTS, BLOCK_N), STORED, GROUP, ZEROS, BLOCK_K
    )
    ready = wait_for_earlier(OVERLAP)
    inputs, factor = _load_row(x + ready, 0, K, 32, BLOCK_K), remainder(ELEMENT)
    if NORMED:
        factor *= tl.rsqrt(tl.sum(_run_sums(inputs * inputs, 32)) / K + EPSILON)
        inputs *= _load_row(gain + ready, 0, K, 32, BLOCK_K)
    totals = _run_sums(inputs, 32) * (1.0 / remainder(ELEMENT))
    inputs = boosted(inputs, ELEMENT)
    for first in range(start, OUTPUTS, step):
        coming = rows_for(tl.where(first + step < OUTPUTS, first + step, first), N, PARTS, BLOCK_N)
        loaded = _load_whole_rows(weight, scales, zeros, coming, STORED, GROUP, ZEROS, BLOCK_K)
        sums = _run_sums(raw_floats(values, ELEMENT) * inputs, 32) - zero.to(tl.float32) * totals
        rows, n = rows_for(first, N, PARTS, BLOCK_N), first + tl.arange(0, BLOCK_N // PARTS)
        result = tl.sum(sums * scale_floats(scale, E8M0), 1) * factor
        result *= row_factors(scales, row_scales, rows, ELEMENT, GROUP, E8M0, ROW_SCALED)
        if BIASED:
            result += tl.load(bias + ready + rows).to(tl.float32)
        result = _gated(result, GATE)
        if ADDED:
            result += tl.load(added + ready + n, n < OUTPUTS, 0.0).to(tl.float32)
        tl.store(out + n, result.to(out.dtype.element_ty), n < OUTPUTS)
        values, scale, zero = loaded
