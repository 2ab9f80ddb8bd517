"""A Triton kernel for a plain linear layer of a few rows, on tensor cores."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import opened, rows_for
from aotc.compiler.backend.gpu.kernels.waiting import prefetch, start_next, wait

_LINE = tl.constexpr(64)  # 16-bit elements in a line of the cache


@triton.jit
def strip_products(
    weight,
    x,
    bias,
    out,
    tokens,
    N: tl.constexpr,
    K: tl.constexpr,
    GATE: tl.constexpr,
    PART: tl.constexpr,
    OVERLAP: tl.constexpr,
    PREFETCHED: tl.constexpr,
    LINGERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # A block makes a strip of outputs for some tokens. It sums over one PART of the columns, and `out` has a
    # matrix for each part. The first PREFETCHED columns are on their way while the kernel before it ends.
    HALVES: tl.constexpr = 2 if GATE else 1
    OUTPUTS: tl.constexpr = N // HALVES
    tiles = tl.cdiv(tokens, BLOCK_M)
    first, low = tl.program_id(0) // tiles * (BLOCK_N // HALVES), tl.program_id(1) * PART
    token = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, is_real = rows_for(first, N, HALVES, BLOCK_N), token < tokens
    weight += rows[:, None] * K
    if PREFETCHED:
        lines = low + tl.arange(0, PREFETCHED // _LINE)[None, :] * _LINE
        prefetch(weight + lines, lines < tl.minimum(low + PART, K), OVERLAP)
    wait(OVERLAP)
    if not LINGERS:
        start_next(OVERLAP)

    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for offset in range(0, PART, BLOCK_K):
        k = tl.multiple_of(low + offset, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
        is_column = k < K if K % PART else tl.full(k.shape, True, tl.int1)
        values = tl.load(weight + k, is_column, 0.0, eviction_policy="evict_first")
        inputs = tl.load(x + token[:, None] * K + k, is_real[:, None] & is_column, 0.0)
        sums = tl.dot(values, tl.trans(inputs), sums)
    if LINGERS:
        # The next kernel's blocks would crowd onto whichever multiprocessors this one leaves room on.
        start_next(OVERLAP)

    result = tl.trans(sums)
    if bias is not None:
        result += tl.load(bias + rows, low == 0, 0.0).to(tl.float32)[None, :]
    if GATE:
        gate, value = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        result = opened(gate, GATE) * value
    n = first + tl.arange(0, BLOCK_N // HALVES)[None, :]
    places = (tl.program_id(1).to(tl.int64) * tokens + token[:, None]) * OUTPUTS + n
    tl.store(out + places, result.to(out.dtype.element_ty), is_real[:, None] & (n < OUTPUTS))
