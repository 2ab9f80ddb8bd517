"""The loop over a sequence's pages that the attention kernels share.

A running softmax is three values for each query: `top`, the largest score so far; `total`, the sum of
`2 ** (score - top)`; and `acc`, the values weighted alike. Scores are in base 2, which is what a GPU has.
"""

import torch
import triton
import triton.language as tl

from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import PAGE_SIZE

# With two blocks of keys and values in flight and the queries, this fits the 99 KB of an sm_89 block.
_BLOCK_BYTES = 32 << 10


def padded(size: int) -> int:
    """The next size that `tl.dot` takes."""
    return max(1 << (size - 1).bit_length(), 16)


def site_constants(site: AttentionSpec) -> dict[str, int | float]:
    """The constexpr arguments of every attention kernel. A float passed any other way would be a float64."""
    token_bytes = (padded(site.head_dim) + padded(site.value_dim)) * getattr(torch, site.dtype).itemsize
    # float32 has no tensor cores at full precision, so its blocks are multiplied in registers.
    budget = _BLOCK_BYTES // 2 if site.dtype == "float32" else _BLOCK_BYTES
    block = next((size for size in (PAGE_SIZE, 32) if size * token_bytes <= budget), 16)
    return {
        "HEADS": site.heads,
        "KV_HEADS": site.kv_heads,
        "DK": site.head_dim,
        "DV": site.value_dim,
        "DK_PAD": padded(site.head_dim),
        "DV_PAD": padded(site.value_dim),
        "SCALE": float(site.scale),
        "SOFTCAP": float(site.softcap),
        "WINDOW": site.window,
        "CHUNK": site.chunk,
        "SINKS": int(site.sinks),
        "PAGE": PAGE_SIZE,
        "BLOCK": block,
    }


@triton.jit
def first_seen(index, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    # The earliest token that the one at `index` attends to.
    first = index * 0
    if WINDOW > 0:
        first = tl.maximum(first, index + 1 - WINDOW)
    if CHUNK > 0:
        first = tl.maximum(first, index // CHUNK * CHUNK)
    return first


@triton.jit
def to_scores(products, SCALE: tl.constexpr, SOFTCAP: tl.constexpr):
    if SOFTCAP > 0:
        tanh = 1.0 - 2.0 / (tl.exp(products * (2.0 * SCALE / SOFTCAP)) + 1.0)
        scores = tanh * (SOFTCAP * 1.4426950408889634)
    else:
        scores = products * (SCALE * 1.4426950408889634)
    return scores


@triton.jit
def add_sinks(top, total, acc, sinks):
    scores = sinks.to(tl.float32) * 1.4426950408889634
    new_top = tl.maximum(top, scores)
    fade = tl.exp2(top - new_top)
    return new_top, total * fade + tl.exp2(scores - new_top), acc * fade[:, None]


@triton.jit
def add_blocks(
    top,
    total,
    acc,
    q,
    keys,
    values,
    pages,
    start,
    stop,
    first,
    last,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_PAD: tl.constexpr,
    DV_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    MASKED: tl.constexpr,
):
    # Takes in the tokens from `start`, a multiple of BLOCK, to `stop`. `keys` and `values` point at one KV
    # head of slot 0. Without MASKED the blocks are whole and seen by all; with it, a query sees those from
    # `first` to `last`.
    token = tl.arange(0, BLOCK)
    dk = tl.arange(0, DK_PAD)[None, :]
    dv = tl.arange(0, DV_PAD)[None, :]
    key_offsets = token[:, None] * (KV_HEADS * DK) + dk
    value_offsets = token[:, None] * (KV_HEADS * DV) + dv
    for at in range(start, stop, BLOCK):
        # BLOCK divides PAGE, so a block lies within one page.
        slot = tl.load(pages + at // PAGE).to(tl.int64) * PAGE + at % PAGE
        key_mask = dk < DK
        value_mask = dv < DV
        if MASKED:
            # Slots past the end may hold NaN, which a weight of 0 would not cancel.
            written = (at + token < stop)[:, None]
            key_mask = key_mask & written
            value_mask = value_mask & written
        k = tl.load(keys + slot * (KV_HEADS * DK) + key_offsets, key_mask, 0.0)
        v = tl.load(values + slot * (KV_HEADS * DV) + value_offsets, value_mask, 0.0)
        scores = to_scores(tl.dot(q, tl.trans(k), input_precision="ieee"), SCALE, SOFTCAP)
        if MASKED:
            index = (at + token)[None, :]
            scores = tl.where((index >= first) & (index <= last), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        total = total * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        top = new_top
    return top, total, acc
