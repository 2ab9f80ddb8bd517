"""A mixture of experts as launches of aotc's Triton kernels, for a piece that is traced for a GPU.

Nothing here reads a value on the host, so a CUDA graph can hold it whatever the routing.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import example_of
from aotc.compiler.backend.gpu.blocks import Tile, tile
from aotc.compiler.backend.gpu.kernels.experts import expert_products, mixed_products
from aotc.compiler.backend.gpu.kernels.linear import GATES
from aotc.compiler.backend.gpu.kernels.routing import group_pairs, top_choices
from aotc.compiler.backend.gpu.linears import GpuLinears
from aotc.compiler.backend.gpu.stored import HOPPER, Stored, flat
from aotc.compiler.backend.token_counts import FEW_TOKENS
from aotc.quant.layout import PackedLayout

_SHARES = (None, "fraction", "softmax")
_MIXED_ROWS, _MIXED_WARPS, _MOST_MIXED_STEPS = 4, 8, 3  # of a block of `mixed_products`
_MOST_LANES = 2048  # of `group_pairs`
# As timed on Hopper: the block for 16-bit weights, by the most tokens to each expert.
_PLAIN_TILES = (
    (8, Tile(16, 64, 128, 4, 4)),
    (32, Tile(32, 128, 64, 4, 4)),
    (math.inf, Tile(128, 256, 64, 8, 4)),
)
_SHORT = 64


@dataclass
class _Routing:
    """What the linear layers that have the same `ids` share. `groups` are by the size of a tile."""

    ids: Tensor
    flat_ids: Tensor | None
    groups: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


class GpuExperts:
    """The kernels for one piece. `overlap` and `tuned` are as for `GpuLinears`."""

    def __init__(self, overlap: bool, tuned: bool) -> None:
        self._overlap, self._tuned = overlap, tuned
        self._routing: _Routing | None = None

    def top_choices(
        self,
        scores: Tensor,
        chosen: int,
        dtype: torch.dtype,
        softmax: bool = False,
        shares: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The top k of each row, or of its `softmax`. `shares` says how its values come to add up to 1."""
        *leading, width = scores.shape
        rows = math.prod(leading)
        values, ids = (scores.new_empty(rows * chosen, dtype=kind) for kind in (dtype, torch.int64))
        constants = {"WIDTH": width, "CHOSEN": chosen, "SOFTMAX": int(softmax)}
        constants |= {"SHARES": _SHARES.index(shares), "OVERLAP": int(self._overlap), "num_warps": 1}
        wrap_triton(top_choices)[rows,](flat(scores), values, ids, **constants)
        return values.view(*leading, chosen), ids.view(*leading, chosen)

    def linear(
        self,
        x: Tensor,
        weight: Sequence[Tensor],
        layout: PackedLayout | None,
        ids: Tensor,
        shares: Tensor | None,
        *,
        gate: str | None = None,
        added: Tensor | None = None,
        dtype: torch.dtype | None = None,
        **norm: Any,
    ) -> Tensor:
        """As `aotc.layers.experts.expert_linear`, with the neighbours that `expert_fusion.py` has folded in.

        Only one token has a `norm`, which gives `x` its `dtype`, or something that is `added`.
        """
        stored, pairs = Stored(weight, layout, int(x.shape[-1])), ids.numel()
        fan = ids.shape[1] if norm or x.dim() == 2 else 1
        if self._routing is None or self._routing.ids is not ids:
            self._routing = _Routing(ids, flat(ids))
        routing, is_one = self._routing, statically_known_true(ids.shape[0] == 1)
        if is_one and shares is not None and fan == 1 and (columns := _mixed_columns(stored, ids.shape[1])):
            return self._mixed(x, stored, routing, shares, added, columns)

        outputs = stored.outputs // 2 if gate else stored.outputs
        out = x.new_empty(pairs * outputs, dtype=dtype)
        if is_one:
            rows = GpuLinears(self._overlap, self._tuned, layout).launch_rows
            rows(x, stored, out, pairs, ids=routing.flat_ids, fan=fan, gate=gate, **norm)
        else:
            self._tiles(x, stored, routing, out, fan, gate)
        results = out.view(*ids.shape, outputs)
        if shares is None:
            return results
        # As a sum of terms, and not a reduction, Inductor makes it inside the kernel that reads it.
        terms = (results.float() * shares.float().unsqueeze(-1)).unbind(1)
        total = functools.reduce(torch.add, terms).to(results.dtype)
        return total if added is None else added + total

    def _mixed(
        self, x: Tensor, weight: Stored, routing: _Routing, shares: Tensor, added: Tensor | None, columns: int
    ) -> Tensor:
        out = x.new_empty(weight.outputs)
        constants = {"N": weight.outputs, "K": weight.inputs, "CHOSEN": routing.ids.shape[1]}
        constants |= {"ADDED": int(added is not None), "OVERLAP": int(self._overlap)}
        constants |= {"BLOCK_N": _MIXED_ROWS, "BLOCK_K": columns, "num_warps": _MIXED_WARPS}
        tensors = flat(weight.tensors[0]), flat(x), routing.flat_ids, flat(shares), flat(added), out
        wrap_triton(mixed_products)[triton.cdiv(weight.outputs, _MIXED_ROWS),](*tensors, **constants)
        return out.view((1, -1) if added is None else added.shape)

    def _tiles(
        self, x: Tensor, weight: Stored, routing: _Routing, out: Tensor, fan: int, gate: str | None
    ) -> None:
        block, short = _block(weight, x.dtype, routing.ids)
        if block.tokens not in routing.groups:
            routing.groups[block.tokens] = self._groups(routing, weight.experts, block.tokens)
        order, owners = routing.groups[block.tokens]
        constants = weight.tile_constants(x.dtype, block.columns)
        constants |= {"FAN": fan, "GATE": GATES.index(gate), "OVERLAP": int(self._overlap)}
        constants |= {"WAITS": int(weight.layout is not None and weight.capability == HOPPER)}
        constants |= {"SHORT": short, "BLOCK_M": block.tokens, "BLOCK_N": block.outputs}
        constants |= {"num_warps": block.warps, "num_stages": block.stages}
        blocks = owners.shape[0] * triton.cdiv(weight.outputs, block.outputs)
        wrap_triton(expert_products)[blocks,](*weight.arguments(), flat(x), order, owners, out, **constants)

    def _groups(self, routing: _Routing, experts: int, size: int) -> tuple[Tensor, Tensor]:
        """Tiles of `size` pairs that have one expert, and each tile's expert."""
        pairs = routing.ids.numel()
        tiles = pairs // size + torch.sym_min(pairs, experts)
        order, owners = (routing.ids.new_empty(n, dtype=torch.int32) for n in (tiles * size, tiles))
        lanes = min(max(triton.next_power_of_2(example_of(pairs)), 128), _MOST_LANES)
        constants = {"EXPERTS": experts, "TILE": size, "OVERLAP": int(self._overlap), "BLOCK": lanes}
        constants |= {"num_warps": lanes // 128}
        wrap_triton(group_pairs)[experts,](routing.flat_ids, order, owners, pairs, **constants)
        return order, owners


def _mixed_columns(weight: Stored, chosen: int) -> int:
    """The width of a step of `mixed_products`, or 0 if the weight is packed or too wide for registers."""
    columns = _MIXED_WARPS * 32 * 128 // weight.bits // triton.next_power_of_2(chosen)
    return 0 if weight.layout or weight.inputs > _MOST_MIXED_STEPS * columns else columns


def _block(weight: Stored, dtype: torch.dtype, ids: Tensor) -> tuple[Tile, int]:
    """The block for the tokens of `ids`, and the most pairs of a short tile."""
    # With plain weights, code that is traced for more than a few tokens serves any number of them.
    is_usual = weight.layout or isinstance(ids.shape[0], int) or example_of(ids.shape[0]) <= FEW_TOKENS
    each = example_of(ids.numel()) / weight.experts if is_usual else math.inf
    block = tile(weight, dtype, each)
    if dtype.itemsize > 2 or weight.capability != HOPPER:
        return block, 0
    if weight.layout is None:
        block = next(plain for most, plain in _PLAIN_TILES if each <= most)
    elif weight.layout.scale == "e8m0" and block.tokens > _SHORT:
        block = block._replace(columns=64)
    return block, _SHORT if block.tokens > _SHORT else 0
