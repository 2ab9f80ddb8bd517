"""The Triton kernel for the linear layers of experts, for several tokens. Pairs are as in `linear.py`."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import _rows_for, wait_for_earlier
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
    rows = expert.to(tl.int64) * N + _rows_for(first, N, PARTS, BLOCK_N)
    pair = tl.load(order + tl.arange(0, BLOCK_M))
    sources = x + (tl.maximum(pair, 0) // FAN).to(tl.int64) * K
    sums = tile_sums(
        weight, scales, zeros, row_scales, rows, sources, pair >= 0, 0, K,
        K, ELEMENT, STORED, GROUP, E8M0, ZEROS, ROW_SCALED, SPAN, PAIRED, WAITS, BLOCK_K,
    )  # fmt: skip
    result = tl.trans(sums)
    if GATE:
        gate, value = tl.split(tl.reshape(result, [BLOCK_M, BLOCK_N // 2, 2]))
        slope = 1.0 if GATE == 1 else 1.5957691216057308 * (1.0 + 0.044715 * gate * gate)
        result = gate * tl.sigmoid(gate * slope) * value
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
