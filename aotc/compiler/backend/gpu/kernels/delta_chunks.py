"""The delta rules on tensor cores, a tile of tokens at a time.

A token's update is what the state gets wrong about its value, so it depends on the earlier updates of its
tile. That is a triangular system, and one kernel inverts those of all tiles at once. A second walks each
span's tiles with the state in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aotc.compiler.backend.gpu.kernels.recurrent import (
    blocks_for,
    decay_between,
    find_span,
    load_decays,
    store_state,
    sum_decays,
)
from aotc.layers.layout import TILE_ROWS

# Wider keys do not fit in shared memory. Narrower ones overlap so much that rounding errors grow.
NARROWEST_KEY, WIDEST_KEY = 16, 128
# Every head is padded to blocks of WIDEST_KEY rows and this many columns. Try any other shape, or number of
# warps or stages, on a GPU first: with Triton 3.6 on sm_90, one such setting made an illegal memory access.
_COLUMNS = 64


@triton.jit
def inverse_norm(values, AXIS: tl.constexpr):
    wide = values.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + 1e-6)


@triton.jit
def invert(lower, TILE: tl.constexpr, LEVELS: tl.constexpr):
    # The inverse of the identity plus `lower`, which is strictly lower triangular. Each level joins pairs of
    # inverted blocks on the diagonal. A series of powers would take no more matmuls, but its terms cancel.
    token = tl.arange(0, TILE)
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        joining = tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0), input_precision="tf32")
        inverse -= tl.dot(joining, inverse, input_precision="tf32")
    return inverse


@triton.jit
def decay_over(is_crossed, logs):
    # For each token, the decay over the tokens that its row of `is_crossed` marks.
    return tl.exp(tl.dot(tl.where(is_crossed, 1.0, 0.0).to(logs.dtype), logs))


@triton.jit
def decayed_products(q, k, logs, TILE: tl.constexpr, LEVELS: tl.constexpr):
    # Each query, and each key, times every earlier key, where each channel decays at its own rate. A level
    # takes pairs of tokens from neighbouring blocks, and decays both to the border, so no factor is above 1.
    late, early = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    reads = tl.where(late == early, tl.dot(q, tl.trans(k)), 0.0)
    overlaps = tl.zeros([TILE, TILE], tl.float32)
    for level in range(LEVELS):
        blocks_apart = (late ^ early) >> level
        is_after_border = (late >> level) & 1 == 1
        factors = decay_over((blocks_apart == 0) & ((early <= late) == is_after_border), logs)
        queries, keys = (q.to(tl.float32) * factors).to(q.dtype), (k.to(tl.float32) * factors).to(k.dtype)
        is_pair = (blocks_apart == 1) & is_after_border
        reads = tl.where(is_pair, tl.dot(queries, tl.trans(keys)), reads)
        overlaps = tl.where(is_pair, tl.dot(keys, tl.trans(keys)), overlaps)
    return reads, overlaps


@triton.jit
def solve_tiles(
    q_ptr,
    k_ptr,
    decay_ptr,
    beta_ptr,
    tiles,
    solutions,
    scores,
    factors,
    fades,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DK_PAD: tl.constexpr,
    ROW_DECAY: tl.constexpr,
    TILE: tl.constexpr,
    LEVELS: tl.constexpr,
    SCALE: tl.constexpr,
):
    # `solutions` turns a tile's errors into its updates, and `scores` turns those into its results. A token's
    # three `factors` scale its query and its key as they read the old state, and its key as it writes the new
    # one; with ROW_DECAY they are those scaled vectors. A tile's first row of `fades` scales the old state.
    head = tl.program_id(0) % HEADS
    row, length, _, _ = find_span(tiles, tl.program_id(0) // HEADS, False)
    token = tl.arange(0, TILE)
    dk = tl.arange(0, DK_PAD)[None, :]
    is_row = token < length
    own = (row + token) * HEADS + head
    shared = (row + token[:, None]) * KEY_HEADS + head // (HEADS // KEY_HEADS)
    is_key = is_row[:, None] & (dk < DK)
    q = tl.load(q_ptr + shared * DK + dk, is_key, 0.0)
    k = tl.load(k_ptr + shared * DK + dk, is_key, 0.0)
    query_scale, key_scale = inverse_norm(q, 1) * SCALE, inverse_norm(k, 1)
    if ROW_DECAY:
        logs = load_decays(decay_ptr + own[:, None] * DK + dk, is_key)
        tl.store(
            fades + (row * HEADS + head) * DK + dk, tl.exp(tl.sum(logs, 0))[None, :], (dk < DK) & (length > 0)
        )
        logs = logs.to(tl.float16)
        since = decay_over(token[:, None] >= token[None, :], logs)
        each = factors + own[:, None] * (3 * DK) + dk
        tl.store(each, q.to(tl.float32) * query_scale[:, None] * since, is_key)
        tl.store(each + DK, k.to(tl.float32) * key_scale[:, None] * since, is_key)
        until = decay_over(token[:, None] < token[None, :], logs)
        tl.store(each + 2 * DK, k.to(tl.float32) * key_scale[:, None] * until, is_key)
        reads, overlaps = decayed_products(q, k, logs, TILE, LEVELS)
    else:
        sums, total = sum_decays(decay_ptr + own, is_row)
        tl.store(fades + row * HEADS + head, tl.exp(total), length > 0)
        tl.store(factors + own * 3, query_scale * tl.exp(sums), is_row)
        tl.store(factors + own * 3 + 1, key_scale * tl.exp(sums), is_row)
        tl.store(factors + own * 3 + 2, key_scale * tl.exp(total - sums), is_row)
        between = decay_between(sums, TILE)
        reads, overlaps = tl.dot(q, tl.trans(k)) * between, tl.dot(k, tl.trans(k)) * between

    square = own[:, None] * TILE + token[None, :]
    tl.store(scores + square, reads * query_scale[:, None] * key_scale[None, :], is_row[:, None])
    beta = tl.load(beta_ptr + own, is_row, 0.0).to(tl.float32)
    overlaps *= (key_scale * beta)[:, None] * key_scale[None, :]
    inverse = invert(tl.where(token[:, None] > token[None, :], overlaps, 0.0), TILE, LEVELS)
    tl.store(solutions + square, inverse * beta[None, :], is_row[:, None])


@triton.jit
def walk_tiles(
    q_ptr,
    k_ptr,
    v_ptr,
    solutions,
    scores,
    factors,
    fades,
    states,
    spans,
    out,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DK_PAD: tl.constexpr,
    ROW_DECAY: tl.constexpr,
    TILE: tl.constexpr,
    DV: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    head = tl.program_id(0) // BLOCKS % HEADS
    first, length, continues, slot = find_span(spans, tl.program_id(0) // (BLOCKS * HEADS), False)
    dk = tl.arange(0, DK_PAD)
    dv = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    kept = states + (slot * HEADS + head) * (DK * DV) + dk[:, None] * DV + dv
    is_kept = (dk < DK)[:, None] & (dv < DV) & (length > 0)
    state = tl.load(kept, is_kept & continues, 0.0).to(tl.float32)
    token = tl.arange(0, TILE)
    value_offsets = token[:, None] * (HEADS * DV) + dv
    square = token[:, None] * (HEADS * TILE) + token[None, :]
    for start in range(0, length, TILE):
        own = (first + start) * HEADS + head
        is_row = start + token < length
        is_key, is_value = is_row[:, None] & (dk < DK)[None, :], is_row[:, None] & (dv < DV)
        if ROW_DECAY:
            each = factors + own * (3 * DK) + (token[:, None] * (HEADS * 3 * DK) + dk[None, :])
            q, k = tl.load(each, is_key, 0.0), tl.load(each + DK, is_key, 0.0)
            writers = tl.load(each + 2 * DK, is_key, 0.0)
            query_scale, key_scale, write_scale = 1.0, 1.0, 1.0
            fade = tl.load(fades + own * DK + dk, dk < DK, 0.0)[:, None]
        else:
            shared = (first + start) * KEY_HEADS + head // (HEADS // KEY_HEADS)
            key_offsets = token[:, None] * (KEY_HEADS * DK) + dk[None, :]
            q = tl.load(q_ptr + shared * DK + key_offsets, is_key, 0.0)
            k = tl.load(k_ptr + shared * DK + key_offsets, is_key, 0.0)
            writers = k
            each = factors + own * 3 + token * (HEADS * 3)
            query_scale = tl.load(each, is_row, 0.0)[:, None]
            key_scale = tl.load(each + 1, is_row, 0.0)[:, None]
            write_scale = tl.load(each + 2, is_row, 0.0)[:, None]
            fade = tl.load(fades + own)
        v = tl.load(v_ptr + own * DV + value_offsets, is_value, 0.0)
        solution = tl.load(solutions + own * TILE + square, is_row[:, None], 0.0)
        score = tl.load(scores + own * TILE + square, is_row[:, None], 0.0)

        rounded = state.to(k.dtype)
        errors = v.to(tl.float32) - tl.dot(k, rounded) * key_scale
        updates = tl.dot(solution, errors.to(k.dtype))
        result = tl.dot(score, updates.to(k.dtype), tl.dot(q, rounded) * query_scale)
        tl.store(out + own * DV + value_offsets, result, is_value)
        state = tl.dot(tl.trans(writers), (updates * write_scale).to(k.dtype), state * fade)
    store_state(kept, state, is_kept)


def by_chunks(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, spans: Tensor, tiles: Tensor
) -> Tensor:
    """The result for the rows of `spans`, each of which `tiles` must divide from its first row on."""
    rows, heads, value_size = v.shape
    _, key_heads, key_size = k.shape
    sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "DK": key_size, "DK_PAD": WIDEST_KEY}
    solutions, scores = k.new_empty(rows, heads, TILE_ROWS), k.new_empty(rows, heads, TILE_ROWS)
    by_row, fades = decay.dim() == 3, k.new_empty(decay.shape, dtype=torch.float32)
    factors = k.new_empty(rows, heads, 3, key_size) if by_row else fades.new_empty(rows, heads, 3)
    solve_tiles[tiles.shape[0] * heads,](
        q, k, decay, beta, tiles, solutions, scores, factors, fades,
        **sizes, ROW_DECAY=by_row, TILE=TILE_ROWS, LEVELS=TILE_ROWS.bit_length() - 1, SCALE=key_size**-0.5,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    out, blocks = q.new_empty(v.shape), blocks_for(value_size, _COLUMNS)
    walk_tiles[spans.shape[0] * heads * blocks,](
        q, k, v, solutions, scores, factors, fades, states, spans, out,
        **sizes, ROW_DECAY=by_row, TILE=TILE_ROWS, DV=value_size, BLOCK=_COLUMNS, BLOCKS=blocks,
        num_warps=4, num_stages=2,
    )  # fmt: skip
    return out
