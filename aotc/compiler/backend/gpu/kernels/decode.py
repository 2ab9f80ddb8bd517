"""Paged attention for one new token of each sequence, which also stores that token's key and value."""

import torch
import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.online_softmax import (
    add_blocks,
    add_sinks,
    first_seen,
    padded,
    site_constants,
    to_scores,
)
from aotc.compiler.backend.gpu.kernels.waiting import start_next, wait
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import MOST_SPLITS

_GROUP_ROWS = 16  # query heads in a block: the fewest rows that a tensor core takes
# Triton shares the stages between a page's number and its contents, so this keeps two blocks in flight.
_STAGES = 5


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
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # A block serves up to ROWS query heads of one KV head, over one split of one sequence's context.
    GROUP: tl.constexpr = HEADS // KV_HEADS
    BANDS: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    band = tl.program_id(0) % BANDS
    kv_head = tl.program_id(0) // BANDS % KV_HEADS
    row = (tl.program_id(0) // (BANDS * KV_HEADS)).to(tl.int64)
    split = tl.program_id(1)
    splits = tl.num_programs(1)

    # The kernel before this one makes q, k and v. It never writes the positions, the slots or the table.
    position = tl.load(positions + row).to(tl.int32)
    pages = table + tl.load(sequence_slots + row) * table_width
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
    base = first // BLOCK * BLOCK
    share = tl.cdiv(position - base, splits * BLOCK) * BLOCK
    start = base + split * share
    stop = tl.minimum(start + share, position)
    top, total, acc = add_blocks(
        top, total, acc, q, keys, values, pages, start, stop, first, stop - 1,
        KV_HEADS, DK, DV, DK_PAD, DV_PAD, SCALE, SOFTCAP, PAGE, BLOCK, True,
    )  # fmt: skip

    if split + band == 0:
        tl.store(keys + slot * (KV_HEADS * DK) + dk, k, dk < DK)
        tl.store(values + slot * (KV_HEADS * DV) + dv, v, dv < DV)

    # `total` is at least 1 unless the split is empty. Then the result is 0, and `top` gives it no weight.
    total = tl.maximum(total, 1e-20)
    part = row * HEADS + head
    if SPLIT:
        part = part * splits + split
        tl.store(weights + part, top + tl.log2(total), is_head)
    result = (acc / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + part[:, None] * DV + dv[None, :], result, is_head[:, None] & (dv < DV)[None, :])


@triton.jit
def combine_splits(
    parts,
    weights,
    out,
    splits,
    DV: tl.constexpr,
    DV_PAD: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # A block serves one head of one row. `weights` holds the base-2 logarithm of each part's share.
    head = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, SPLITS)
    dv = tl.arange(0, DV_PAD)
    used = split < splits
    part = head * splits + split
    wait(OVERLAP)
    start_next(OVERLAP)
    logs = tl.load(weights + part, used, float("-inf"))
    results = tl.load(parts + part[:, None] * DV + dv[None, :], used[:, None] & (dv < DV)[None, :], 0.0)
    shares = tl.exp2(logs - tl.max(logs, 0))
    result = tl.sum(results * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(out + head * DV + dv, result.to(out.dtype.element_ty), dv < DV)


class Decode(torch.nn.Module):
    """One block for each sequence and KV head, for batches that fill the chip that way."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__()
        self.constants = {**site_constants(site), "ROWS": _GROUP_ROWS}
        self.blocks = _blocks_for_a_row(site)
        self.overlaps = torch.cuda.get_device_properties(0).major >= 9

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        q, k, v, keys, values, table, sequence_slots, positions, *rest = inputs
        sinks = rest[0] if rest else None
        out = q.new_empty(q.shape[0], q.shape[1], v.shape[2])
        overlap = int(self.overlaps and q.is_cuda)
        decode_attention[q.shape[0] * self.blocks, 1](
            q, k, v, sinks, keys, values, table, sequence_slots, positions, out, None, table.shape[1],
            **self.constants, SPLIT=0, OVERLAP=overlap, num_warps=4, num_stages=_STAGES,
        )  # fmt: skip
        return (out,)


class SplitDecode(torch.nn.Module):
    """Splits each context between as many blocks as the scratch `parts` and `weights` have room for."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__()
        self.constants = {**site_constants(site), "ROWS": _GROUP_ROWS}
        self.combining = {"DV": site.value_dim, "DV_PAD": padded(site.value_dim), "SPLITS": MOST_SPLITS}
        self.blocks = _blocks_for_a_row(site)
        self.overlaps = torch.cuda.get_device_properties(0).major >= 9

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        q, k, v, keys, values, table, sequence_slots, positions, parts, weights, *rest = inputs
        sinks = rest[0] if rest else None
        rows, heads, splits, size = parts.shape
        overlap = int(self.overlaps and q.is_cuda)
        decode_attention[rows * self.blocks, splits](
            q, k, v, sinks, keys, values, table, sequence_slots, positions, parts, weights, table.shape[1],
            **self.constants, SPLIT=1, OVERLAP=overlap, num_warps=4, num_stages=_STAGES,
        )  # fmt: skip
        out = q.new_empty(rows, heads, size)
        combine_splits[rows * heads,](
            parts, weights, out, splits, **self.combining, OVERLAP=overlap, num_warps=4
        )
        return (out,)


def _blocks_for_a_row(site: AttentionSpec) -> int:
    return site.kv_heads * -(-site.heads // site.kv_heads // _GROUP_ROWS)
