"""Absorbed latent attention, in which every head reads the stored latents as its keys and its values.

`own` is each query's own part times the weight, and the rest of the query is read from `q`. A result is a
mean of latents, which the caller expands. The running softmax is as in `online_softmax.py`.
"""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.online_softmax import to_scores
from aotc.compiler.backend.gpu.kernels.prefill import find_rows


@triton.jit
def load_queries(
    own_ptr,
    q_ptr,
    query,
    wanted,
    DK: tl.constexpr,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    RANK_PAD: tl.constexpr,
    SHARED_PAD: tl.constexpr,
):
    # Both parts of the queries with these numbers, which count every head of every row.
    dr = tl.arange(0, RANK_PAD)[None, :]
    ds = tl.arange(0, SHARED_PAD)[None, :]
    own = tl.load(own_ptr + query[:, None] * RANK + dr, wanted[:, None] & (dr < RANK), 0.0)
    shared = tl.load(q_ptr + query[:, None] * DK + (DK - SHARED) + ds, wanted[:, None] & (ds < SHARED), 0.0)
    return own, shared


@triton.jit
def add_latents(
    top,
    total,
    acc,
    own,
    shared,
    kept,
    pages,
    start,
    stop,
    last,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    RANK_PAD: tl.constexpr,
    SHARED_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # Takes in the tokens from `start`, a multiple of BLOCK, to `stop`. A query sees those up to its `last`.
    token = tl.arange(0, BLOCK)
    dr = tl.arange(0, RANK_PAD)[None, :]
    ds = tl.arange(0, SHARED_PAD)[None, :]
    offsets = token[:, None] * (RANK + SHARED)
    for at in range(start, stop, BLOCK):
        # BLOCK divides PAGE, so a block lies within one page.
        block = kept + (tl.load(pages + at // PAGE).to(tl.int64) * PAGE + at % PAGE) * (RANK + SHARED)
        # Slots past the end may hold NaN, which a weight of 0 would not cancel.
        written = (at + token < stop)[:, None]
        latents = tl.load(block + offsets + dr, written & (dr < RANK), 0.0)
        ends = tl.load(block + offsets + RANK + ds, written & (ds < SHARED), 0.0)
        products = tl.dot(shared, tl.trans(ends), input_precision="ieee")
        products = tl.dot(own, tl.trans(latents), products, input_precision="ieee")
        scores = tl.where(
            (at + token)[None, :] <= last[:, None], to_scores(products, SCALE, 0), float("-inf")
        )
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(latents.dtype), latents, acc * fade[:, None], input_precision="ieee")
        top = new_top
    return top, total, acc


@triton.jit
def decode_latent(
    own_ptr,
    q_ptr,
    new_ptr,
    kept,
    table,
    sequence_slots,
    positions,
    out,
    weights,
    table_width,
    HEADS: tl.constexpr,
    DK: tl.constexpr,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    RANK_PAD: tl.constexpr,
    SHARED_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
):
    # A block serves up to ROWS heads, over one split of one sequence's context.
    BANDS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    band = tl.program_id(0) % BANDS
    row = (tl.program_id(0) // BANDS).to(tl.int64)
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    position = tl.load(positions + row).to(tl.int32)
    pages = table + tl.load(sequence_slots + row) * table_width
    share = tl.cdiv(position, splits * BLOCK) * BLOCK
    start = split * share
    stop = tl.minimum(start + share, position)
    head = band * ROWS + tl.arange(0, ROWS)
    query = row * HEADS + head
    leads = split == 0
    if leads | (start < stop):
        own, shared = load_queries(
            own_ptr, q_ptr, query, head < HEADS, DK, RANK, SHARED, RANK_PAD, SHARED_PAD
        )
        dr = tl.arange(0, RANK_PAD)
        ds = tl.arange(0, SHARED_PAD)
        latent = tl.load(new_ptr + row * (RANK + SHARED) + dr, dr < RANK, 0.0)
        end = tl.load(new_ptr + row * (RANK + SHARED) + RANK + ds, ds < SHARED, 0.0)
        if split + band == 0:
            slot = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE
            tl.store(kept + slot * (RANK + SHARED) + dr, latent, dr < RANK)
            tl.store(kept + slot * (RANK + SHARED) + RANK + ds, end, ds < SHARED)

        # Split 0 starts from the new token, so no block reads the slot that one of them writes.
        product = tl.sum(own.to(tl.float32) * latent.to(tl.float32)[None, :], 1)
        product += tl.sum(shared.to(tl.float32) * end.to(tl.float32)[None, :], 1)
        top = tl.where(leads, to_scores(product, SCALE, 0), -1e30)
        total = tl.zeros([ROWS], tl.float32) + leads.to(tl.float32)
        acc = tl.zeros([ROWS, RANK_PAD], tl.float32) + tl.where(leads, latent.to(tl.float32), 0.0)[None, :]
        top, total, acc = add_latents(
            top, total, acc, own, shared, kept, pages, start, stop, tl.zeros([ROWS], tl.int32) + stop - 1,
            RANK, SHARED, RANK_PAD, SHARED_PAD, SCALE, PAGE, BLOCK,
        )  # fmt: skip
        part = query * splits + split
        if SPLIT:
            tl.store(weights + part, top + tl.log2(total), head < HEADS)
        result = (acc / total[:, None]).to(out.dtype.element_ty)
        tl.store(
            out + part[:, None] * RANK + dr[None, :], result, (head < HEADS)[:, None] & (dr < RANK)[None, :]
        )
    elif SPLIT:
        tl.store(weights + query * splits + split, float("-inf"), head < HEADS)


@triton.jit
def combine_latents(
    parts,
    weights,
    out,
    splits,
    RANK: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    # A block serves WIDTH values of one query, SPLITS parts at a time. `weights` holds the base-2 logarithm
    # of each part's share. The parts that are empty come last, and were not written.
    query = tl.program_id(0).to(tl.int64)
    dr = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    every = tl.arange(0, MOST_SPLITS)
    logs = tl.load(weights + query * splits + every, every < splits, float("-inf"))
    top = tl.max(logs, 0)
    total = tl.sum(tl.exp2(logs - top), 0)
    used = tl.sum((logs != float("-inf")).to(tl.int32), 0)
    acc = tl.zeros([SPLITS, WIDTH], tl.float32)
    for first in range(0, used, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        part = query * splits + split
        shares = tl.exp2(tl.load(weights + part, split < used, float("-inf")) - top)
        acc += shares * tl.load(parts + part * RANK + dr[None, :], (split < used) & (dr < RANK)[None, :], 0.0)
    tl.store(out + query * RANK + dr, (tl.sum(acc, 0) / total).to(out.dtype.element_ty), dr < RANK)


@triton.jit
def store_latents(
    new_ptr,
    kept,
    table,
    tiles,
    table_width,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    row, count, start, pages = find_rows(tiles, table, table_width, tl.program_id(0), TILE, ROWS)
    token = tl.arange(0, ROWS)[:, None]
    index = start + token
    slot = tl.load(pages + index // PAGE, token < count, 0).to(tl.int64) * PAGE + index % PAGE
    d = tl.arange(0, WIDTH_PAD)[None, :]
    wanted = (token < count) & (d < WIDTH)
    tl.store(kept + slot * WIDTH + d, tl.load(new_ptr + (row + token) * WIDTH + d, wanted), wanted)


@triton.jit
def prefill_latent(
    own_ptr,
    q_ptr,
    kept,
    table,
    tiles,
    out,
    table_width,
    HEADS: tl.constexpr,
    DK: tl.constexpr,
    RANK: tl.constexpr,
    SHARED: tl.constexpr,
    RANK_PAD: tl.constexpr,
    SHARED_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    # A block serves ROWS of a tile's queries, counting every head of every row, so none is spent on padding.
    BANDS: tl.constexpr = TILE * HEADS // ROWS
    row, count, start, pages = find_rows(tiles, table, table_width, tl.program_id(0) // BANDS, TILE, TILE)
    first = tl.program_id(0) % BANDS * ROWS
    if first < count * HEADS:
        within = first + tl.arange(0, ROWS)
        wanted = within < count * HEADS
        query = row * HEADS + within
        own, shared = load_queries(own_ptr, q_ptr, query, wanted, DK, RANK, SHARED, RANK_PAD, SHARED_PAD)
        top = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, RANK_PAD], tl.float32)
        stop = start + tl.minimum(tl.cdiv(first + ROWS, HEADS), count)
        top, total, acc = add_latents(
            top, total, acc, own, shared, kept, pages, 0, stop, start + within // HEADS,
            RANK, SHARED, RANK_PAD, SHARED_PAD, SCALE, PAGE, BLOCK,
        )  # fmt: skip
        dr = tl.arange(0, RANK_PAD)[None, :]
        result = (acc / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + query[:, None] * RANK + dr, result, wanted[:, None] & (dr < RANK))
