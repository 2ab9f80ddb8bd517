"""A mixture of experts as launches of aotc's Triton kernels, for a piece that is traced for a GPU.

Nothing here reads a value on the host, so a CUDA graph can hold it whatever the routing.
"""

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
from aotc.compiler.backend.gpu.kernels.experts import expert_products
from aotc.compiler.backend.gpu.kernels.routing import group_pairs, top_choices
from aotc.compiler.backend.gpu.linears import _GATES, GpuLinears
from aotc.compiler.backend.gpu.stored import HOPPER, Stored, flat
from aotc.compiler.backend.token_counts import FEW_TOKENS
from aotc.layers.experts import add_up
from aotc.quant.layout import PackedLayout

_SHARES = (None, "fraction", "softmax")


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
        constants = {
            "WIDTH": width,
            "CHOSEN": chosen,
            "SOFTMAX": int(softmax),
            "SHARES": _SHARES.index(shares),
        }
        constants |= {"OVERLAP": int(self._overlap), "num_warps": 1}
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
        dtype: torch.dtype | None = None,
        **norm: Any,
    ) -> Tensor:
        """As `aotc.layers.experts.expert_linear`, with the neighbours that `expert_fusion.py` has folded in.

        Only one token has a `norm`, which gives `x` its `dtype`.
        """
        stored, pairs = Stored(weight, layout, int(x.shape[-1])), ids.numel()
        fan = ids.shape[1] if norm or x.dim() == 2 else 1
        if self._routing is None or self._routing.ids is not ids:
            self._routing = _Routing(ids, flat(ids))
        routing, is_one = self._routing, statically_known_true(ids.shape[0] == 1)
        outputs = stored.outputs // 2 if gate else stored.outputs
        out = x.new_empty(pairs * outputs, dtype=dtype)
        if is_one:
            rows = GpuLinears(self._overlap, self._tuned, layout)._rows
            rows(x, stored, out, pairs, ids=routing.flat_ids, fan=fan, gate=gate, **norm)
        else:
            self._tiles(x, stored, routing, out, fan, gate)
        return add_up(out.view(*ids.shape, outputs), shares)

    def _tiles(
        self, x: Tensor, weight: Stored, routing: _Routing, out: Tensor, fan: int, gate: str | None
    ) -> None:
        block, short = _block(weight, x.dtype, routing.ids)
        if block.tokens not in routing.groups:
            routing.groups[block.tokens] = self._groups(routing, weight.experts, block.tokens)
        order, owners = routing.groups[block.tokens]
        constants = weight.tile_constants(x.dtype, block.columns)
        constants |= {"FAN": fan, "GATE": _GATES.index(gate), "OVERLAP": int(self._overlap)}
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
        lanes = min(max(triton.next_power_of_2(pairs), 128), 4096) if isinstance(pairs, int) else 4096
        constants = {"EXPERTS": experts, "TILE": size, "OVERLAP": int(self._overlap), "BLOCK": lanes}
        warps = max(lanes // 512, 1)
        wrap_triton(group_pairs)[experts,](
            routing.flat_ids, order, owners, pairs, **constants, num_warps=warps
        )
        return order, owners


def _block(weight: Stored, dtype: torch.dtype, ids: Tensor) -> tuple[Tile, int]:
    """The block for the tokens of `ids`, and the most pairs of a short tile."""
    # With plain weights, code that is traced for more than a few tokens serves any number of them.
    is_usual = weight.layout or isinstance(ids.shape[0], int) or example_of(ids.shape[0]) <= FEW_TOKENS
    each = example_of(ids.numel()) / weight.experts if is_usual else math.inf
    if weight.layout or dtype.itemsize > 2 or weight.capability != HOPPER:
        return tile(weight, dtype, each), 0
    if each <= 32:
        return Tile(16, 64, 128, 4, 4) if each <= 8 else Tile(32, 128, 64, 4, 4), 0
    return Tile(128, 256, 64, 8, 4), 64
