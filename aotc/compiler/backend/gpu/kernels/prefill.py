"""Paged attention for chunks of prompts, after a pass that stores their keys and values.

The work comes as tiles. Each is a first row, a number of rows up to `TILE_ROWS`, the first row's index in
its sequence, and that sequence's slot. Rows in no tile are left alone.
"""

import torch
import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels import GluonLauncher
from aotc.compiler.backend.gpu.kernels.online_softmax import (
    add_blocks,
    add_sinks,
    first_seen,
    padded,
    site_constants,
)
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.layout import TILE_ROWS

_STORED_ROWS = 16
_STORE_CONSTANTS = ("KV_HEADS", "DK", "DV", "DK_PAD", "DV_PAD", "PAGE")
_GROUPED_CONSTANTS = ("HEADS", "KV_HEADS", "DK", "DV", "SCALE", "SINKS", "PAGE", "TILE")
# For each padded size of a head, the keys in a block of `warp_groups.py`. Narrower heads gain nothing.
_GROUPED_BLOCKS = {128: 128, 256: 64}
_LEAST_GROUPED_ROWS = 257  # it takes 2 to 3 µs longer to start, which a shorter step does not win back


@triton.jit
def find_rows(tiles, table, table_width, number, TILE: tl.constexpr, ROWS: tl.constexpr):
    # The band of ROWS rows with this number: its first row, its count, its first index and its page table.
    tile = tiles + number // (TILE // ROWS) * 4
    skipped = number % (TILE // ROWS) * ROWS
    row = tl.load(tile).to(tl.int64) + skipped
    count = tl.minimum(tl.load(tile + 1) - skipped, ROWS)
    return row, count, tl.load(tile + 2) + skipped, table + tl.load(tile + 3).to(tl.int64) * table_width


@triton.jit
def store_tokens(
    k_ptr,
    v_ptr,
    keys,
    values,
    table,
    tiles,
    table_width,
    KV_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_PAD: tl.constexpr,
    DV_PAD: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    kv_head = tl.program_id(0) % KV_HEADS
    row, count, start, pages = find_rows(tiles, table, table_width, tl.program_id(0) // KV_HEADS, TILE, ROWS)
    token = tl.arange(0, ROWS)[:, None]
    is_row = token < count
    index = start + token
    slot = tl.load(pages + index // PAGE, is_row, 0).to(tl.int64) * PAGE + index % PAGE
    source = (row + token) * KV_HEADS + kv_head
    target = slot * KV_HEADS + kv_head
    dk = tl.arange(0, DK_PAD)[None, :]
    dv = tl.arange(0, DV_PAD)[None, :]
    k = tl.load(k_ptr + source * DK + dk, is_row & (dk < DK))
    v = tl.load(v_ptr + source * DV + dv, is_row & (dv < DV))
    tl.store(keys + target * DK + dk, k, is_row & (dk < DK))
    tl.store(values + target * DV + dv, v, is_row & (dv < DV))


@triton.jit
def prefill_attention(
    q_ptr,
    sinks_ptr,
    keys,
    values,
    table,
    tiles,
    out,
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
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
):
    # A block serves one head of ROWS queries. Neighbouring blocks share a KV head, and so the cache.
    head = tl.program_id(0) % HEADS
    row, count, start, pages = find_rows(tiles, table, table_width, tl.program_id(0) // HEADS, TILE, ROWS)
    token = tl.arange(0, ROWS)[:, None]
    is_row = token < count
    dk = tl.arange(0, DK_PAD)[None, :]
    dv = tl.arange(0, DV_PAD)[None, :]
    q = tl.load(q_ptr + (row * HEADS + head) * DK + token * (HEADS * DK) + dk, is_row & (dk < DK), 0.0)
    keys += head // (HEADS // KV_HEADS) * DK
    values += head // (HEADS // KV_HEADS) * DV

    # A finite `top`, because a window can hide the whole of a block from a query.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, DV_PAD], tl.float32)
    if SINKS:
        top, total, acc = add_sinks(top, total, acc, tl.load(sinks_ptr + head))

    # A band past the end of its tile has nothing to read.
    start = tl.where(count > 0, start, 0)
    stop = start + count
    first = first_seen(start + token, WINDOW, CHUNK)
    last = start + token
    if WINDOW > 0 or CHUNK > 0:
        masked_from = first_seen(start, WINDOW, CHUNK) // BLOCK * BLOCK
    else:
        masked_from = start // BLOCK * BLOCK
        top, total, acc = add_blocks(
            top, total, acc, q, keys, values, pages, 0, masked_from, first, last,
            KV_HEADS, DK, DV, DK_PAD, DV_PAD, SCALE, SOFTCAP, PAGE, BLOCK, False,
        )  # fmt: skip
    top, total, acc = add_blocks(
        top, total, acc, q, keys, values, pages, masked_from, stop, first, last,
        KV_HEADS, DK, DV, DK_PAD, DV_PAD, SCALE, SOFTCAP, PAGE, BLOCK, True,
    )  # fmt: skip

    result = (acc / tl.maximum(total, 1e-20)[:, None]).to(out.dtype.element_ty)
    tl.store(out + (row * HEADS + head) * DV + token * (HEADS * DV) + dv, result, is_row & (dv < DV))


@triton.jit
def grouped_attention(
    q_ptr, sinks_ptr, keys, values, table, tiles, out, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, WIDTH: tl.constexpr,
    SCALE: tl.constexpr, SINKS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # The stand-in for the kernel of `warp_groups.py`, which a build compiles in its place.
    tl.store(out, float("nan"))


class Prefill(torch.nn.Module):
    """Stores the tiles' keys and values, then attends over the store."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__()
        shared = site_constants(site)
        # Wide heads and float32 leave room for as few queries in a block as keys.
        rows = int(min(shared["BLOCK"], TILE_ROWS))
        self.constants = {**shared, "TILE": TILE_ROWS, "ROWS": rows}
        self.storing = {
            **{name: shared[name] for name in _STORE_CONSTANTS},
            "TILE": TILE_ROWS,
            "ROWS": _STORED_ROWS,
        }
        self.storing_blocks = site.kv_heads * TILE_ROWS // _STORED_ROWS
        self.blocks = site.heads * TILE_ROWS // rows

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        q, k, v, keys, values, table, tiles, *rest = inputs
        sinks = rest[0] if rest else None
        count, width = tiles.shape[0], table.shape[1]
        store_tokens[count * self.storing_blocks,](
            k, v, keys, values, table, tiles, width, **self.storing, num_warps=4
        )
        out = q.new_empty(q.shape[0], q.shape[1], v.shape[2])
        self.attend(count, q, sinks, keys, values, table, tiles, out, width)
        return (out,)

    def attend(self, tiles: int, q: torch.Tensor, *rest: object) -> None:
        prefill_attention[tiles * self.blocks,](q, *rest, **self.constants, num_warps=4, num_stages=3)


class GroupedPrefill(Prefill):
    """`Prefill` with a thread block for each pair of heads that share keys, unless the step is short."""

    def __init__(self, site: AttentionSpec) -> None:
        super().__init__(site)
        width = int(self.constants["DK_PAD"])
        shared = {name: self.constants[name] for name in _GROUPED_CONSTANTS}
        self.grouped = {**shared, "WIDTH": width, "BLOCK": _GROUPED_BLOCKS[width]}
        self.pairs = (site.heads // site.kv_heads + 1) // 2 * site.kv_heads

    def attend(self, tiles: int, q: torch.Tensor, *rest: object) -> None:
        # One artifact serves every size, and skips a launch that has no blocks.
        is_long = torch.sym_min(q.shape[0] // _LEAST_GROUPED_ROWS, 1)
        super().attend(tiles * (1 - is_long), q, *rest)
        grouped_attention[tiles * is_long * self.pairs,](q, *rest, **self.grouped, num_warps=4)


def by_warp_groups(site: AttentionSpec) -> GluonLauncher | None:
    """The launcher for `sm_90`, if the site has heads in 16 bits that read their whole context."""
    width = padded(site.head_dim)
    is_plain = not (site.window or site.chunk or site.softcap) and site.scale > 0
    fits = width in _GROUPED_BLOCKS and padded(site.value_dim) == width and site.dtype != "float32"
    is_aligned = site.head_dim % 16 == site.value_dim % 16 == 0
    # A head with keys of its own is computed twice, which pays only where the other kernel has small blocks.
    pays = site.heads > site.kv_heads or width > 128
    if not (is_plain and fits and is_aligned and pays):
        return None
    return GluonLauncher(GroupedPrefill(site), f"{__package__}.warp_groups:grouped_attention", (9, 0))
