"""Launches the kernels that round or reorder the input of a packed linear layer."""

import math

import torch
import triton
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.library import wrap_triton

from aotc.compiler.backend.compat.any_size import contiguous, example_of
from aotc.compiler.backend.gpu.kernels.activations import pick_columns, round_rows
from aotc.compiler.backend.gpu.stored import flat
from aotc.compiler.backend.token_counts import FEW_TOKENS

_PICKED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LEAST_PICKED = 256  # columns. A narrower row lies in a few cache lines.
_MOST_ROW_BYTES = 65536  # in shared memory
_PICKED_FOR_FEW_ROWS = 4096  # columns in a block
_PICKED_AT_ONCE = 132 * 16384  # columns, for which Hopper has registers


def rounded_rows(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The FP8 codes of the matrix `x`, a column of each row's factor, and a float32 scalar that is 1."""
    rows, inputs = x.shape[0], int(x.shape[1])
    codes = x.new_empty(rows * inputs, dtype=torch.float8_e4m3fn)
    factors, one = (x.new_empty(size, dtype=torch.float32) for size in (rows, 1))
    block = triton.next_power_of_2(inputs)
    wrap_triton(round_rows)[rows,](x, codes, factors, one, K=inputs, BLOCK_K=block, num_warps=_warps(block))
    return codes.view(rows, inputs), factors.view(rows, 1), one.view(())


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """As torch's. Inductor would read each picked column by itself, from every tensor that `x` is made of."""
    if x.is_cuda and index.is_cuda and _picks_most_columns(x, dim, index):
        return picked_columns(x, index)
    return torch.ops.aten.index_select.default(x, dim, index)


def picked_columns(x: Tensor, index: Tensor) -> Tensor:
    """`x[..., index]`, for rows that fit in shared memory."""
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.shape[-1], len(index)
    whole, part = triton.next_power_of_2(inputs), triton.next_power_of_2(outputs)
    if example_of(rows) <= FEW_TOKENS:
        part = min(part, _PICKED_FOR_FEW_ROWS)
    grid = torch.sym_min(rows, _PICKED_AT_ONCE // whole), triton.cdiv(outputs, part)
    matrix, out = contiguous(x).view(rows, inputs), x.new_empty(rows * outputs)
    sizes = {"N": outputs, "K": inputs, "BLOCK_N": part, "BLOCK_K": whole, "num_warps": _warps(whole)}
    wrap_triton(pick_columns)[grid](matrix, flat(index), out, rows, **sizes)
    return out.view(*x.shape[:-1], outputs)


def _picks_most_columns(x: Tensor, dim: int, index: Tensor) -> bool:
    """Whether it pays to read the rows whole, as it does for act-order."""
    if x.dim() < 2 or dim % x.dim() != x.dim() - 1 or index.dim() != 1 or x.dtype not in _PICKED_DTYPES:
        return False
    inputs, outputs = x.shape[-1], index.shape[0]
    if not isinstance(inputs, int) or not isinstance(outputs, int):
        return False
    fits = max(_LEAST_PICKED, inputs // 8) <= outputs <= inputs <= _MOST_ROW_BYTES // x.element_size()
    return fits and not statically_known_true(math.prod(x.shape[:-1]) <= 1)


def _warps(columns: int) -> int:
    return min(max(columns // 512, 1), 16)
