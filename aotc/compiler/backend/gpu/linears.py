"""Linear layers as launches of aotc's Triton kernels, for a piece that is traced for a GPU.

Each way is right at every size. The number of rows that a piece is traced with chooses the fastest.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import contiguous, example_of
from aotc.compiler.backend.gpu.blocks import TALL_ROWS, part_width, row_blocks, tall_blocks, tile
from aotc.compiler.backend.gpu.kernels.linear import GATES, row_products, tall_products
from aotc.compiler.backend.gpu.kernels.tiles import tile_products
from aotc.compiler.backend.gpu.many_rows import rounded_products, widened_products
from aotc.compiler.backend.gpu.stored import FIRST_WITH_FP8, HOPPER, Stored, flat
from aotc.compiler.backend.token_counts import SOME_TOKENS
from aotc.quant.layout import PackedLayout

_MOST_EXACT = 16  # rows for which FP8 activations gain nothing
# The elements of a weight that is widened whole. A larger one is a head, which has few rows even in a prompt.
_MOST_WIDENED = 500_000_000


@dataclass(frozen=True)
class GpuLinears:
    """The kernels for a `weight` that is packed in `layout`, or else is one plain tensor.

    `overlap` is as in overlap.py, and `tuned` offers several block sizes.
    """

    overlap: bool = False
    tuned: bool = False
    layout: PackedLayout | None = None

    def row_linear(
        self, x: Tensor, weight: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, **fused: Any
    ) -> Tensor:
        """One row, with the options of `launch_rows`. cuBLAS pads one to eight, and often adds a pass."""
        out = x.new_empty(shape[-1], dtype=dtype)
        self.launch_rows(x, Stored(weight, self.layout, int(x.shape[-1])), out, 1, **fused)
        return out.view(shape)

    def linear(self, x: Tensor, weight: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """As `aotc.quant.operators.quantized_linear`."""
        stored, rows = Stored(weight, self.layout, int(x.shape[-1])), math.prod(x.shape[:-1])
        matrix, usual = contiguous(x).view(rows, stored.inputs), example_of(rows)
        if self.layout and usual > _MOST_EXACT and _can_round(self.layout, stored, x.dtype):
            out = rounded_products(matrix, stored, self.layout)
        elif usual > SOME_TOKENS and stored.outputs * stored.inputs <= _MOST_WIDENED:
            out = widened_products(matrix, stored)
        elif statically_known_true(rows == 1):
            out = x.new_empty(stored.outputs)
            self.launch_rows(matrix, stored, out, 1)
        else:
            out = self._tiles(matrix, stored, rows)
        out = out.view(*x.shape[:-1], stored.outputs)
        return out if bias is None else out + bias

    def launch_rows(
        self,
        x: Tensor,
        weight: Stored,
        out: Tensor,
        pairs: int,
        *,
        ids: Tensor | None = None,
        fan: int = 1,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
        epsilon: float = 0.0,
        gate: str | None = None,
        added: Tensor | None = None,
        leads: bool = False,
    ) -> None:
        """With a `gain`, `x` is RMS-normed first. A `gate` halves the result, and `added` comes last.

        If it `leads`, the next kernel may start before this one has waited.
        """
        flags = {"ROUTED": ids, "BIASED": bias, "NORMED": gain, "ADDED": added}
        constants: dict[str, float] = {name: int(given is not None) for name, given in flags.items()}
        constants |= {**weight.constants(), "FAN": fan, "EPSILON": epsilon}
        constants |= {"GATE": GATES.index(gate), "OVERLAP": int(self.overlap)}
        tensors = [*weight.arguments(), *map(flat, (x, ids, bias, gain, added)), out]
        if ids is None and (blocks := tall_blocks(weight)):
            columns = triton.next_power_of_2(weight.inputs)
            sizes = {"BLOCK_N": TALL_ROWS, "BLOCK_K": columns, "num_warps": columns // 1024, "num_stages": 1}
            wrap_triton(tall_products)[blocks,](*tensors, **constants, **sizes)
            return

        def grid(block: dict[str, int]) -> tuple[int, int]:
            return triton.cdiv(weight.outputs, block["BLOCK_N"]), pairs

        configs = row_blocks(weight, ids is not None)
        kernel = triton.autotune(configs if self.tuned else configs[:1], key=[])(row_products)
        wrap_triton(kernel)[grid](*tensors, **constants, LEADS=int(leads))

    def _tiles(self, x: Tensor, weight: Stored, rows: int) -> Tensor:
        block = tile(weight, x.dtype, example_of(rows))
        width = part_width(weight, block, example_of(rows))
        parts = triton.cdiv(weight.inputs, width)
        grid = (rows + block.tokens - 1) // block.tokens, triton.cdiv(weight.outputs, block.outputs), parts
        out = x.new_empty(parts * rows * weight.outputs, dtype=torch.float32 if parts > 1 else x.dtype)
        constants = weight.tile_constants(x.dtype, block.columns)
        constants |= {"OVERLAP": int(self.overlap), "PART": width}
        constants |= {"WAITS": int(self.layout is not None and weight.capability == HOPPER)}
        constants |= {"BLOCK_M": block.tokens, "BLOCK_N": block.outputs}
        constants |= {"num_warps": block.warps, "num_stages": block.stages}
        # A flat matrix would lose its rows, and Inductor could not write it from the kernel of its norm.
        wrap_triton(tile_products)[grid](*weight.arguments(), contiguous(x), out, rows, **constants)
        # Inductor adds up the parts, in this order, inside the kernel that reads the result.
        return functools.reduce(torch.add, out.view(parts, rows, weight.outputs).unbind()).to(x.dtype)


def _can_round(layout: PackedLayout, weight: Stored, dtype: torch.dtype) -> bool:
    """cuBLAS takes scales for groups on Hopper alone."""
    has_kernel = weight.capability == HOPPER if layout.group else weight.capability >= FIRST_WITH_FP8
    return has_kernel and dtype.itemsize == 2 and layout.can_round(weight.outputs, weight.inputs)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """An outer product, such as RoPE's angles, is a multiplication, which fuses with its neighbours."""
    is_outer = min(left.dim(), right.dim()) > 1 and statically_known_true(left.shape[-1] == 1)
    return contiguous(left * right) if is_outer else torch.ops.aten.matmul.default(left, right)
