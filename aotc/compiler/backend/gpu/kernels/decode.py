"""Paged attention for one new token of each sequence, which also stores that token's key and value."""

import torch
import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.online_softmax import (
    add_blocks,
    add_sinks,
    first_seen,
    site_constants,
    to_scores,
)
from aotc.compiler.backend.gpu.kernels.waiting import start_next, wait
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import MOST_SPLITS

_GROUP_ROWS = 16  # query heads in a block: the fewest rows that a tensor core takes
# Triton shares the stages between a page's number and its contents, so this keeps two blocks in flight.
_STAGES = 5
_COMBINING = ("HEADS", "DV", "DV_PAD", "WINDOW", "CHUNK", "BLOCK")


@triton.jit
def _split(position, splits, WINDOW: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    # Where the first split of a context starts, the tokens in each, and how many of the splits have any.
    base = first_seen(position, WINDOW, CHUNK) // BLOCK * BLOCK
    length = tl.maximum(position - base, 1)
    share = tl.cdiv(length, splits * BLOCK) * BLOCK
    return base, share, tl.cdiv(length, share)


@triton.jit
def decode_attention(
    q_ptr,
    k_ptr,
    v_ptr,
    sinks_ptr,
    keys,
    values,
    table,
    sequence_slots,
    positions,
    out,
    parts,
    weights,
    table_width,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_PAD: tl.constexpr,
    DV_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SINKS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # A block serves up to ROWS query heads of one KV head, over one split of one sequence's context.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BANDS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    band = tl.program_id(0) % BANDS
    kv_head = tl.program_id(0) // BANDS % KV_HEADS
    row = (tl.program_id(0) // (BANDS * KV_HEADS)).to(tl.int64)
    split = tl.program_id(1)
    splits = 1 if parts is None else tl.num_programs(1)

    # The kernel before this one makes q, k and v. It never writes the positions, the slots or the table.
    position = tl.load(positions + row).to(tl.int32)
    pages = table + tl.load(sequence_slots + row) * table_width
    base, share, used = _split(position, splits, WINDOW, CHUNK, BLOCK)
    if parts is not None and split >= used:
        return
    slot = tl.load(pages + position // PAGE).to(tl.int64) * PAGE + position % PAGE
    wait(OVERLAP)
    start_next(OVERLAP)
    member = band * ROWS + tl.arange(0, ROWS)
    is_head = member < GROUP
    head = kv_head * GROUP + member
    dk = tl.arange(0, DK_PAD)
    dv = tl.arange(0, DV_PAD)
    q_at = q_ptr + (row * HEADS + head)[:, None] * DK + dk[None, :]
    q = tl.load(q_at, is_head[:, None] & (dk < DK)[None, :], 0.0)
    k = tl.load(k_ptr + (row * KV_HEADS + kv_head) * DK + dk, dk < DK, 0.0)
    v = tl.load(v_ptr + (row * KV_HEADS + kv_head) * DV + dv, dv < DV, 0.0)
    keys += kv_head * DK
    values += kv_head * DV

    # Split 0 starts from the new token, so no block reads the slot that one of them writes. The others start
    # from nothing, with a finite `top` so that no difference of two tops is NaN.
    leads = split == 0
    new_score = to_scores(tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1), SCALE, SOFTCAP)
    top = tl.where(leads, new_score, -1e30)
    total = tl.zeros([ROWS], tl.float32) + leads.to(tl.float32)
    acc = tl.zeros([ROWS, DV_PAD], tl.float32) + tl.where(leads, v.to(tl.float32), 0.0)[None, :]
    if SINKS:
        sinks = tl.load(sinks_ptr + head, is_head, 0.0).to(tl.float32)
        top, total, acc = add_sinks(top, total, acc, tl.where(leads, sinks, float("-inf")))

    first = first_seen(position, WINDOW, CHUNK)
    start = base + split * share
    stop = tl.minimum(start + share, position)
    top, total, acc = add_blocks(
        top, total, acc, q, keys, values, pages, start, stop, first, stop - 1,
        KV_HEADS, DK, DV, DK_PAD, DV_PAD, SCALE, SOFTCAP, PAGE, BLOCK, True,
    )  # fmt: skip

    if split + band == 0:
        tl.store(keys + slot * (KV_HEADS * DK) + dk, k, dk < DK)
        tl.store(values + slot * (KV_HEADS * DV) + dv, v, dv < DV)

    result, part = acc / total[:, None], row * HEADS + head
    is_written = is_head[:, None] & (dv < DV)[None, :]
    if parts is None or used == 1:
        tl.store(out + part[:, None] * DV + dv[None, :], result.to(out.dtype.element_ty), is_written)
    else:
        part = part * splits + split
        tl.store(weights + part, top + tl.log2(total), is_head)
        tl.store(parts + part[:, None] * DV + dv[None, :], result, is_written)


@triton.jit
def combine_splits(
    parts,
    weights,
    positions,
    out,
    splits,
    HEADS: tl.constexpr,
    DV: tl.constexpr,
    DV_PAD: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # A block serves one head of one row. `weights` holds the base-2 logarithm of each part's share.
    # A context with one split has its result already.
    head = tl.program_id(0).to(tl.int64)
    _, _, used = _split(tl.load(positions + head // HEADS).to(tl.int32), splits, WINDOW, CHUNK, BLOCK)
    wait(OVERLAP)
    start_next(OVERLAP)
    if used > 1:
        split, dv = tl.arange(0, SPLITS), tl.arange(0, DV_PAD)
        part, is_used = head * splits + split, split < used
        logs = tl.load(weights + part, is_used, float("-inf"))
        results = tl.load(
            parts + part[:, None] * DV + dv[None, :], is_used[:, None] & (dv < DV)[None, :], 0.0
        )
        shares = tl.exp2(logs - tl.max(logs, 0))
        result = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
        tl.store(out + head * DV + dv, result.to(out.dtype.element_ty), dv < DV)


class Decode(torch.nn.Module):
    """One block for each sequence and KV head, for batches that fill the chip that way."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__()
        self.constants = {**site_constants(site), "ROWS": _GROUP_ROWS}
        self.blocks = site.kv_heads * -(-site.heads // site.kv_heads // _GROUP_ROWS)
        self.overlaps = torch.cuda.get_device_properties(0).major >= 9

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        q, k, v, keys, values, table, sequence_slots, positions, *rest = inputs
        sinks, overlap = rest[0] if rest else None, int(self.overlaps and q.is_cuda)
        out = q.new_empty(q.shape[0], q.shape[1], v.shape[2])
        decode_attention[q.shape[0] * self.blocks, 1](
            q, k, v, sinks, keys, values, table, sequence_slots, positions, out, None, None, table.shape[1],
            **self.constants, OVERLAP=overlap, num_warps=4, num_stages=_STAGES,
        )  # fmt: skip
        return (out,)


class SplitDecode(Decode):
    """Splits each context between as many blocks as the scratch `parts` and `weights` have room for."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__(site)
        self.combining = {name: self.constants[name] for name in _COMBINING} | {"SPLITS": MOST_SPLITS}

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        q, k, v, keys, values, table, sequence_slots, positions, parts, weights, *rest = inputs
        sinks, overlap = rest[0] if rest else None, int(self.overlaps and q.is_cuda)
        rows, heads, splits, size = parts.shape
        out = q.new_empty(rows, heads, size)
        decode_attention[rows * self.blocks, splits](
            q, k, v, sinks, keys, values, table, sequence_slots, positions, out, parts, weights,
            table.shape[1], **self.constants, OVERLAP=overlap, num_warps=4, num_stages=_STAGES,
        )  # fmt: skip
        combine_splits[rows * heads,](
            parts, weights, positions, out, splits, **self.combining, OVERLAP=overlap, num_warps=4
        )
        return (out,)
