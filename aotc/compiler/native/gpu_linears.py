"""aotc's linear operators as launches of its own kernels, for a piece that is traced for a GPU.

Nothing here reads a value on the host, so a CUDA graph can hold it whatever the routing.
"""

import math
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from aotc.compiler.native.any_size import contiguous
from aotc.compiler.native.linear_kernels import group_pairs, row_products, tile_products
from aotc.ops.linears import add_up

_WARPS = 4
# The rows, and the bytes of each, that a block of the one-row kernel has in flight. With less, latency bounds
# it, and not bandwidth. Plain weights are 1 to 6% faster in fewer, longer rows.
_BLOCK, _PLAIN_BLOCK = (8, 2048), (4, 4096)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, by the one-row kernel if `x` is one row: cuBLAS pads that to eight, and often adds a pass."""
    fixed = weight.dim() == 2 and all(isinstance(size, int) for size in weight.shape)
    one_row = statically_known_true(x.numel() == x.shape[-1])
    if not (fixed and one_row and x.dtype in (torch.float32, torch.float16, torch.bfloat16)):
        return torch.ops.aten.linear.default(x, weight, bias)
    out = _products(x, weight, None, None, 1).view(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias


def quantized_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """As `aotc.ops.linears.quantized_linear`."""
    out = _products(x, weight, scale, None, math.prod(x.shape[:-1])).view(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias


def expert_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, ids: Tensor, shares: Tensor | None, transposed: bool
) -> Tensor:
    """As `aotc.ops.linears.expert_linear`."""
    weight = contiguous(weight.mT) if transposed else weight
    out = _products(x, weight, scale, ids, ids.numel())
    return add_up(out.view(*ids.shape, weight.shape[1]), shares)


def _products(x: Tensor, weight: Tensor, scale: Tensor | None, ids: Tensor | None, pairs: Any) -> Tensor:
    experts, outputs, inputs = (1, *weight.shape)[-3:]
    fan = ids.shape[1] if ids is not None and x.dim() == 2 else 1
    constants = {"N": outputs, "K": inputs, "FAN": fan, "num_warps": _WARPS}
    constants |= {"SCALED": int(scale is not None), "ROUTED": int(ids is not None)}
    # Inductor may pad the rows of a tensor that it lays out, so the kernels are given flat ones.
    x, out = contiguous(x).view(-1), x.new_empty(pairs * outputs)
    ids = None if ids is None else contiguous(ids).view(-1)

    # With so few pairs, few of them share an expert, so little is read twice.
    if statically_known_true(pairs <= max(experts // 2, 1)):
        height, row_bytes = _PLAIN_BLOCK if scale is None and ids is None else _BLOCK
        width = max(min(row_bytes // weight.element_size(), triton.next_power_of_2(inputs)), 16)
        rows = contiguous(weight).view(-1)
        wrap_triton(row_products)[triton.cdiv(outputs, height), pairs](
            x, rows, scale, ids, out, **constants, BLOCK_N=height, BLOCK_K=width, num_stages=1
        )
        return out

    tile = _tile(x.dtype, few=statically_known_true(pairs <= 16 * experts))
    order, bounds, groups = None, None, (pairs + tile["BLOCK_M"] - 1) // tile["BLOCK_M"]
    if ids is not None:
        order, bounds = (ids.new_empty(size, dtype=torch.int32) for size in (pairs, 2 * experts))
        wrap_triton(group_pairs)[experts,](ids, order, bounds, pairs, BLOCK=1024, num_warps=_WARPS)
        groups = experts
    wrap_triton(tile_products)[groups, triton.cdiv(outputs, tile["BLOCK_N"])](
        x, weight, scale, order, bounds, out, pairs, **constants, **tile
    )
    return out


def _tile(dtype: torch.dtype, few: bool) -> dict[str, int]:
    """Sizes that fit the 99 KB of shared memory of an sm_89 block. Few tokens need many narrow blocks."""
    if dtype == torch.float32:
        return {"BLOCK_M": 16 if few else 32, "BLOCK_N": 32, "BLOCK_K": 32, "num_stages": 2}
    if few:
        return {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256, "num_stages": 4}
    return {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 128, "num_stages": 3}
