"""Makes the launcher of each kernel of latent attention."""

import torch
from torch import Tensor

from aotc.compiler.backend.gpu.kernels import Launcher
from aotc.compiler.backend.gpu.kernels.latent.absorbed import (
    combine_latents,
    decode_latent,
    prefill_latent,
    store_latents,
)
from aotc.compiler.backend.gpu.kernels.latent.blocks import (
    Blocks,
    decode_blocks,
    expanded_blocks,
    prefill_blocks,
)
from aotc.compiler.backend.gpu.kernels.latent.expanded import expanded_latent
from aotc.compiler.backend.gpu.kernels.online_softmax import padded
from aotc.ir.plan import TensorType
from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.triton_backend import MOST_SPLITS
from aotc.layers.layout import TILE_ROWS

_EACH_ROW = TensorType(("rows",), "int64")
_TILES = TensorType(("tiles", 4), "int32")
_STORED_ROWS = 8
_COMBINED = {"MOST_SPLITS": MOST_SPLITS, "SPLITS": 32, "WIDTH": 128}


def prefill(site: LatentSpec) -> Launcher:
    """Absorbed attention for the rows in some tiles of prompts."""
    return Launcher(_Prefill(site), _inputs(site, tiles=_TILES))


def decode(site: LatentSpec) -> Launcher:
    """Absorbed attention for one new token of each sequence."""
    return Launcher(_Decode(site), _inputs(site, sequence_slots=_EACH_ROW, positions=_EACH_ROW))


def split_decode(site: LatentSpec) -> Launcher:
    """`decode` for a small batch, with scratch tensors for the parts into which it splits each context."""
    parts = TensorType(("rows", site.heads, "splits", site.rank), "float32")
    weights = TensorType(("rows", site.heads, "splits"), "float32")
    inputs = _inputs(site, sequence_slots=_EACH_ROW, positions=_EACH_ROW, parts=parts, weights=weights)
    return Launcher(_Decode(site), inputs)


def expanded_prefill(site: LatentSpec) -> Launcher:
    """Attention of some of the heads, for the rows in some tiles of prompts."""
    inputs = {
        "q": TensorType(("rows", "heads", site.head_dim), site.dtype),
        "by_head": TensorType(("tokens", "heads", site.own_dim + site.value_dim), site.dtype),
        "context": TensorType(("tokens", site.latent_dim), site.dtype),
        "tiles": _TILES,
    }
    return Launcher(_Expanded(site), inputs)


def _inputs(site: LatentSpec, **more: TensorType) -> dict[str, TensorType]:
    return {
        "own": TensorType(("rows", site.heads, site.rank), site.dtype),
        "q": TensorType(("rows", site.heads, site.head_dim), site.dtype),
        "latents": TensorType(("rows", site.latent_dim), site.dtype),
        "kept": TensorType(("slots", site.latent_dim), site.dtype),
        "table": TensorType(("sequences", "pages"), "int32"),
        **more,
    }


def _sizes(site: LatentSpec) -> dict[str, int | float]:
    return {
        "RANK": site.rank,
        "SHARED": site.shared_dim,
        "SHARED_PAD": padded(site.shared_dim),
        "SCALE": float(site.scale),
    }


def _absorbed(site: LatentSpec, blocks: Blocks) -> dict[str, int | float]:
    sizes = {"HEADS": site.heads, "DK": site.head_dim, "RANK_PAD": padded(site.rank), "PAGE": PAGE_SIZE}
    return {**_sizes(site), **sizes, **blocks._asdict()}


class _Decode(torch.nn.Module):
    """Splits each context between as many blocks as any scratch tensors have room for."""

    def __init__(self, site: LatentSpec) -> None:
        super().__init__()
        self.constants = _absorbed(site, decode_blocks(site))
        self.bands = -(-site.heads // int(self.constants["ROWS"]))
        self.combining = {"RANK": site.rank, **_COMBINED}
        self.strips = -(-site.rank // _COMBINED["WIDTH"])

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        own, q, latents, kept, table, slots, positions, *scratch = inputs
        rows, out = own.shape[0], torch.empty_like(own)
        parts, weights = scratch or (out, None)
        splits = parts.shape[2] if scratch else 1
        decode_latent[rows * self.bands, splits](
            own, q, latents, kept, table, slots, positions, parts, weights, table.shape[1],
            **self.constants, SPLIT=1 if scratch else 0,
        )  # fmt: skip
        if scratch:
            combine_latents[rows * own.shape[1], self.strips](
                parts, weights, out, splits, **self.combining, num_warps=4
            )
        return (out,)


class _Prefill(torch.nn.Module):
    """Stores the tiles' latents, then attends over the store."""

    def __init__(self, site: LatentSpec) -> None:
        super().__init__()
        self.constants = {**_absorbed(site, prefill_blocks(site)), "TILE": TILE_ROWS}
        self.bands = TILE_ROWS * site.heads // int(self.constants["ROWS"])
        widths = {"WIDTH": site.latent_dim, "WIDTH_PAD": padded(site.latent_dim)}
        self.storing = {**widths, "PAGE": PAGE_SIZE, "TILE": TILE_ROWS, "ROWS": _STORED_ROWS}

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        own, q, latents, kept, table, tiles = inputs
        count, width, out = tiles.shape[0], table.shape[1], torch.empty_like(own)
        store_latents[count * (TILE_ROWS // _STORED_ROWS),](
            latents, kept, table, tiles, width, **self.storing, num_warps=4
        )
        prefill_latent[count * self.bands,](own, q, kept, table, tiles, out, width, **self.constants)
        return (out,)


class _Expanded(torch.nn.Module):
    def __init__(self, site: LatentSpec) -> None:
        super().__init__()
        own, values = padded(site.own_dim), padded(site.value_dim)
        widths = {"OWN": site.own_dim, "OWN_PAD": own, "DV": site.value_dim, "DV_PAD": values}
        self.constants = {**_sizes(site), **widths, "TILE": TILE_ROWS, **expanded_blocks(site)._asdict()}
        self.bands = TILE_ROWS // int(self.constants["ROWS"])
        self.value_dim = site.value_dim

    def forward(self, q: Tensor, by_head: Tensor, context: Tensor, tiles: Tensor) -> tuple[Tensor]:
        rows, heads, _ = q.shape
        out = q.new_empty(rows, heads, self.value_dim)
        expanded_latent[tiles.shape[0] * self.bands * heads,](
            q, by_head, context, tiles, out, heads, **self.constants
        )
        return (out,)
