"""Launches the kernel for a plain 16-bit linear layer of a few rows."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton
from torch.nn import functional

from aotc.compiler.backend.compat.any_size import contiguous, example_of
from aotc.compiler.backend.gpu.blocks import strip
from aotc.compiler.backend.gpu.kernels.linear import GATES
from aotc.compiler.backend.gpu.kernels.norms import sum_norm
from aotc.compiler.backend.gpu.kernels.strips import strip_products
from aotc.compiler.backend.gpu.stored import flat


def strip_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gate: str | None = None,
    in_parts: bool = False,
    *,
    overlap: bool,
) -> Tensor:
    """As `aten.linear`. A `gate` halves the result. One `in_parts` has a first dimension to add up."""
    (outputs, inputs), rows = weight.shape, math.prod(x.shape[:-1])
    block = strip(outputs, inputs, example_of(rows), gate is not None)
    parts = triton.cdiv(inputs, block.part)
    inner_gate = gate if parts == 1 else None
    width = outputs // 2 if inner_gate else outputs
    out = x.new_empty(parts * rows * width, dtype=x.dtype if parts == 1 else torch.float32)

    constants = {"N": outputs, "K": inputs, "GATE": GATES.index(inner_gate), "PART": block.part}
    constants |= {"OVERLAP": int(overlap), "PREFETCHED": block.prefetched, "LINGERS": int(block.lingers)}
    constants |= {"BLOCK_M": block.tokens, "BLOCK_N": block.outputs, "BLOCK_K": block.columns}
    constants |= {"num_warps": 4, "num_stages": block.stages}
    grid = (rows + block.tokens - 1) // block.tokens * triton.cdiv(outputs, block.outputs), parts
    # A flat matrix would lose its rows, and Inductor could not write it from the kernel of its norm.
    wrap_triton(strip_products)[grid](flat(weight), contiguous(x), flat(bias), out, rows, **constants)

    out = out.view(parts, *x.shape[:-1], width)
    return out if in_parts else _finished(out.unbind(), None if inner_gate else gate).to(x.dtype)


def summed_norm(
    parts: Tensor, residual: Tensor, gain: Tensor, epsilon: float, *, overlap: bool
) -> list[Tensor]:
    """`residual` plus the result that `strip_linear` left in `parts`, and the RMS norm of that."""
    size, block = residual.shape[-1], triton.next_power_of_2(residual.shape[-1])
    results = [residual.new_empty(residual.numel()) for _ in range(2)]
    constants = {"PARTS": len(parts), "SIZE": size, "EPSILON": epsilon, "OVERLAP": int(overlap)}
    constants |= {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}
    wrap_triton(sum_norm)[math.prod(residual.shape[:-1]),](
        *map(flat, (parts, residual, gain)), *results, **constants
    )
    return [result.view(residual.shape) for result in results]


def _finished(parts: Sequence[Tensor], gate: str | None) -> Tensor:
    """Inductor adds up the parts, in this order, inside the kernel that reads the result."""
    total = functools.reduce(torch.add, parts)
    if gate is None:
        return total
    first, second = total.chunk(2, -1)
    return (functional.silu(first) if gate == "silu" else functional.gelu(first, approximate="tanh")) * second
