"""Latent attention for long chunks of prompts, over contexts that the caller has gathered and expanded.

`context` has the latents of the sequences end to end, and `by_head` has each head's own part of their keys
and then its values. A tile is as in `prefill.py`, but ends with where its sequence starts in those two.
"""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.online_softmax import to_scores


@triton.jit
def expanded_latent(
    q_ptr,
    by_head,
    context,
    tiles,
    out,
    heads,
    OWN: tl.constexpr,
    SHARED: tl.constexpr,
    DV: tl.constexpr,
    RANK: tl.constexpr,
    OWN_PAD: tl.constexpr,
    SHARED_PAD: tl.constexpr,
    DV_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    # A block serves one head of ROWS queries.
    head = tl.program_id(0) % heads
    band = tl.program_id(0) // heads
    tile = tiles + band // (TILE // ROWS) * 4
    skipped = band % (TILE // ROWS) * ROWS
    count = tl.minimum(tl.load(tile + 1) - skipped, ROWS)
    start = tl.load(tile + 2) + skipped
    origin = tl.load(tile + 3).to(tl.int64)
    row = tl.arange(0, ROWS)[:, None]
    query = (tl.load(tile).to(tl.int64) + skipped + row) * heads + head
    do = tl.arange(0, OWN_PAD)[None, :]
    ds = tl.arange(0, SHARED_PAD)[None, :]
    dv = tl.arange(0, DV_PAD)[None, :]
    own = tl.load(q_ptr + query * (OWN + SHARED) + do, (row < count) & (do < OWN), 0.0)
    shared = tl.load(q_ptr + query * (OWN + SHARED) + OWN + ds, (row < count) & (ds < SHARED), 0.0)

    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DV_PAD], tl.float32)
    token = tl.arange(0, BLOCK)
    # A band past the end of its tile has nothing to read.
    stop = tl.where(count > 0, start + count, 0)
    for at in range(0, stop, BLOCK):
        there = (at + token < stop)[:, None]
        expanded = by_head + ((origin + at) * heads + head) * (OWN + DV) + token[:, None] * heads * (OWN + DV)
        latents = context + (origin + at) * (RANK + SHARED) + token[:, None] * (RANK + SHARED)
        keys = tl.load(expanded + do, there & (do < OWN), 0.0)
        ends = tl.load(latents + RANK + ds, there & (ds < SHARED), 0.0)
        values = tl.load(expanded + OWN + dv, there & (dv < DV), 0.0)
        products = tl.dot(shared, tl.trans(ends), input_precision="ieee")
        products = tl.dot(own, tl.trans(keys), products, input_precision="ieee")
        scores = tl.where((at + token)[None, :] <= start + row, to_scores(products, SCALE, 0), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None], input_precision="ieee")
        top = new_top
    result = (acc / tl.maximum(total, 1e-20)[:, None]).to(out.dtype.element_ty)
    tl.store(out + query * DV + dv, result, (row < count) & (dv < DV))
