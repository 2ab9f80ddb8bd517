"""Triton kernels for the linear layers of experts. Pairs are as in `linear.py`."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import opened, rows_for, wait_for_earlier
from aotc.compiler.backend.gpu.kernels.tiles import tile_sums


@triton.jit
def _tile(
    weight, scales, zeros, row_scales, x, order, out, expert, first,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    E8M0: tl.constexpr, ZEROS: tl.constexpr, ROW_SCALED: tl.constexpr, SPAN: tl.constexpr,
    PAIRED: tl.constexpr, FAN: tl.constexpr, GATE: tl.constexpr, WAITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = 2 if GATE else 1
    OUTPUTS: tl.constexpr = N // PARTS
    rows = expert.to(tl.int64) * N + rows_for(first, N, PARTS, BLOCK_N)
    pair = tl.load(order + tl.arange(0, BLOCK_M))
    sources = x + (tl.maximum(pair, 0) // FAN).to(tl.int64) * K
    sums = tile_sums(
        weight, scales, zeros, row_scales, rows, sources, pair >= 0, 0, K,
        K, ELEMENT, STORED, GROUP, E8M0, ZEROS, ROW_SCALED, SPAN, PAIRED, WAITS, BLOCK_K,
    )  # fmt: skip
    result = tl.trans(sums)
    if GATE:
        gate, value = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        result = opened(gate, GATE) * value
    n = first + tl.arange(0, BLOCK_N // PARTS)[None, :]
    places = out + pair.to(tl.int64)[:, None] * OUTPUTS + n
    tl.store(places, result.to(out.dtype.element_ty), (pair >= 0)[:, None] & (n < OUTPUTS))


@triton.jit
def expert_products(
    weight, scales, zeros, row_scales, x, order, owners, out,
    N: tl.constexpr, K: tl.constexpr, ELEMENT: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    E8M0: tl.constexpr, ZEROS: tl.constexpr, ROW_SCALED: tl.constexpr, SPAN: tl.constexpr,
    PAIRED: tl.constexpr, FAN: tl.constexpr, GATE: tl.constexpr, OVERLAP: tl.constexpr, WAITS: tl.constexpr,
    SHORT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # A block makes some outputs of one tile of `group_pairs`. A tile of at most SHORT pairs takes less work.
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * (BLOCK_N // 2 if GATE else BLOCK_N)
    ready = wait_for_earlier(OVERLAP)
    order += ready + tile * BLOCK_M
    expert = tl.load(owners + ready + tile)
    if tl.load(order + SHORT) >= 0:
        _tile(
            weight, scales, zeros, row_scales, x, order, out, expert, first, N, K, ELEMENT, STORED, GROUP,
            E8M0, ZEROS, ROW_SCALED, SPAN, PAIRED, FAN, GATE, WAITS, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    elif SHORT > 0 and expert >= 0:
        _tile(
            weight, scales, zeros, row_scales, x, order, out, expert, first, N, K, ELEMENT, STORED, GROUP,
            E8M0, ZEROS, ROW_SCALED, SPAN, PAIRED, FAN, GATE, WAITS, SHORT, BLOCK_N, BLOCK_K,
        )  # fmt: skip


@triton.jit
def mixed_products(
    weight, x, ids, shares, added, out,
    N: tl.constexpr, K: tl.constexpr, CHOSEN: tl.constexpr, ADDED: tl.constexpr, OVERLAP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # A block makes a few outputs of the weighted sum of one token's results. Each expert has its own warps.
    # With the loads in this order a thread needs 64 registers, so that all blocks of a layer run at once.
    choice = tl.arange(0, triton.next_power_of_2(CHOSEN))[:, None]
    first, k, is_chosen = tl.program_id(0) * BLOCK_N, tl.arange(0, BLOCK_K)[None, :], choice < CHOSEN
    ready = wait_for_earlier(OVERLAP)
    matrices = weight + tl.load(ids + ready + choice, is_chosen, 0).to(tl.int64) * (N * K)
    values, inputs = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for start in tl.static_range(0, K, BLOCK_K):
        for row in tl.static_range(BLOCK_N):
            places = matrices + (tl.minimum(first + row, N - 1) * K + start + k)
            values += (tl.load(places, is_chosen & (start + k < K), 0.0, eviction_policy="evict_first"),)
    n = first + tl.arange(0, BLOCK_N)
    result = tl.load(added + ready + n, n < N, 0.0).to(tl.float32) if ADDED else tl.zeros(n.shape, tl.float32)
    share = tl.load(shares + ready + choice, is_chosen, 0.0).to(tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        inputs += (tl.load(x + ready + choice * K + start + k, is_chosen & (start + k < K), 0.0),)
    for row in tl.static_range(BLOCK_N):
        terms = tl.zeros(values[0].shape, tl.float32)
        for step in tl.static_range(len(inputs)):
            terms += values[step * BLOCK_N + row].to(tl.float32) * inputs[step].to(tl.float32)
        result += tl.where(n == first + row, tl.sum(tl.sum(terms * share, 1), 0), 0.0)
    tl.store(out + n, result.to(out.dtype.element_ty), n < N)
