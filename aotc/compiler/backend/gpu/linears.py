"""Linear layers as launches of aotc's Triton kernels, for a piece that is traced for a GPU.

Nothing here reads a value on the host, so a CUDA graph can hold it whatever the routing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import contiguous
from aotc.compiler.backend.gpu.kernels.linear import group_pairs, row_products, tile_products
from aotc.layers.experts import add_up

_WARPS = 4
# A block of the one-row kernel: its rows, the bytes of each that it has in flight, and its warps. With less,
# latency bounds it, and not bandwidth. The first is the fastest on an H100, and -O3 times them all.
_PLAIN_BLOCKS = ((2, 4096, 4), (4, 4096, 4), (4, 8192, 8), (8, 2048, 4))
_OTHER_BLOCKS = ((8, 2048, 4), (4, 2048, 4), (4, 4096, 4), (8, 4096, 8))
_GATES = (None, "silu", "gelu")


@dataclass(frozen=True)
class GpuLinears:
    """The kernels for a `weight` that is one plain tensor, or values and a scale for each output.

    `overlap` is as in overlap.py, and `tuned` offers several block sizes.
    """

    overlap: bool = False
    tuned: bool = False

    def row_linear(
        self, x: Tensor, weight: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, **fused: Any
    ) -> Tensor:
        """A linear of one row, with `_rows`' options. cuBLAS pads one to eight, and often adds a pass."""
        values, scale = _with_scale(weight)
        out = x.new_empty(shape[-1], dtype=dtype)
        self._rows(x, values, out, 1, scale=scale, **fused)
        return out.view(shape)

    def linear(self, x: Tensor, weight: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """As `aotc.quant.operators.quantized_linear`."""
        out = self._products(x, *_with_scale(weight), None, math.prod(x.shape[:-1]))
        out = out.view(*x.shape[:-1], weight[0].shape[0])
        return out if bias is None else out + bias

    def expert_linear(
        self, x: Tensor, weight: Sequence[Tensor], ids: Tensor, shares: Tensor | None
    ) -> Tensor:
        """As `aotc.layers.experts.expert_linear`."""
        out = self._products(x, *_with_scale(weight), ids, ids.numel())
        return add_up(out.view(*ids.shape, weight[0].shape[1]), shares)

    def _products(
        self, x: Tensor, weight: Tensor, scale: Tensor | None, ids: Tensor | None, pairs: int
    ) -> Tensor:
        experts, outputs, _ = (1, *weight.shape)[-3:]
        fan = ids.shape[1] if ids is not None and x.dim() == 2 else 1
        out = x.new_empty(pairs * outputs)
        # With so few pairs, few of them share an expert, so little is read twice.
        if statically_known_true(pairs <= max(experts // 2, 1)):
            self._rows(x, weight, out, pairs, scale=scale, ids=ids, fan=fan)
        else:
            _tiles(x, weight, out, pairs, scale, ids, fan)
        return out

    def _rows(
        self,
        x: Tensor,
        weight: Tensor,
        out: Tensor,
        pairs: int,
        *,
        scale: Tensor | None = None,
        ids: Tensor | None = None,
        fan: int = 1,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
        epsilon: float = 0.0,
        gate: str | None = None,
        added: Tensor | None = None,
    ) -> None:
        """With a `gain`, `x` is RMS-normed first. A `gate` halves the result, and `added` comes last."""
        outputs, inputs = weight.shape[-2:]
        flags = {"SCALED": scale, "ROUTED": ids, "BIASED": bias, "NORMED": gain, "ADDED": added}
        constants: dict[str, float] = {name: int(given is not None) for name, given in flags.items()}
        constants |= {"N": outputs, "K": inputs, "FAN": fan, "EPSILON": epsilon}
        constants |= {"GATE": _GATES.index(gate), "OVERLAP": int(self.overlap)}
        blocks = _PLAIN_BLOCKS if scale is None and ids is None else _OTHER_BLOCKS
        widest = max(triton.next_power_of_2(inputs), 16)
        configs = [
            triton.Config({"BLOCK_N": rows, "BLOCK_K": min(size // weight.element_size(), widest)}, warps, 1)
            for rows, size, warps in (blocks if self.tuned else blocks[:1])
        ]

        def grid(block: dict[str, int]) -> tuple[int, int]:
            return triton.cdiv(outputs, block["BLOCK_N"]), pairs

        tensors = map(_flat, (weight, x, scale, ids, bias, gain, added))
        wrap_triton(triton.autotune(configs, key=[])(row_products))[grid](*tensors, out, **constants)


def _tiles(
    x: Tensor, weight: Tensor, out: Tensor, pairs: int, scale: Tensor | None, ids: Tensor | None, fan: int
) -> None:
    experts, outputs, inputs = (1, *weight.shape)[-3:]
    constants = {"N": outputs, "K": inputs, "FAN": fan, "num_warps": _WARPS}
    constants |= {"SCALED": int(scale is not None), "ROUTED": int(ids is not None)}
    tile = _tile(x.dtype, few=statically_known_true(pairs <= 16 * experts))
    order, bounds, groups = None, None, (pairs + tile["BLOCK_M"] - 1) // tile["BLOCK_M"]
    if ids is not None:
        order, bounds = (ids.new_empty(size, dtype=torch.int32) for size in (pairs, 2 * experts))
        wrap_triton(group_pairs)[experts,](_flat(ids), order, bounds, pairs, BLOCK=1024, num_warps=_WARPS)
        groups = experts
    wrap_triton(tile_products)[groups, triton.cdiv(outputs, tile["BLOCK_N"])](
        _flat(x), weight, scale, order, bounds, out, pairs, **constants, **tile
    )


def _with_scale(weight: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return weight[0], weight[1] if len(weight) > 1 else None


def _flat(tensor: Tensor | None) -> Tensor | None:
    """Inductor may pad the rows of a tensor that it lays out, so the kernels are given flat ones."""
    return None if tensor is None else contiguous(tensor).view(-1)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """An outer product, such as RoPE's angles, is a multiplication, which fuses with its neighbours."""
    is_outer = min(left.dim(), right.dim()) > 1 and statically_known_true(left.shape[-1] == 1)
    return contiguous(left * right) if is_outer else torch.ops.aten.matmul.default(left, right)


def _tile(dtype: torch.dtype, few: bool) -> dict[str, int]:
    """Sizes that fit the 99 KB of shared memory of an sm_89 block. Few tokens need many narrow blocks."""
    if dtype == torch.float32:
        return {"BLOCK_M": 16 if few else 32, "BLOCK_N": 32, "BLOCK_K": 32, "num_stages": 2}
    if few:
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256, "num_stages": 4}
    return {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 128, "num_stages": 3}
