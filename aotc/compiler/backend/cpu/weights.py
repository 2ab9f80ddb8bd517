"""Linear layers and embeddings as calls of `cpu/weights.cpp`, for a piece that is traced for a CPU.

BLAS reads a weight at half the speed of memory when there are few rows. These kernels also widen a weight
as they read it, so a float32 model can leave a 16-bit checkpoint as it is, with the same results.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from aotc.compiler.backend.compat import any_size, shims
from aotc.compiler.backend.compat.any_size import contiguous
from aotc.ops.library import define

_OPERATORS = ("wide_linear", "wide_rows", "packed_linear")
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# Inductor's own loops cost less than a call, and it can fuse them.
_LEAST_ELEMENTS = 1 << 12


def install() -> None:
    """Defines the operators of this file and of `packed.py`, and has Inductor call their C functions."""
    define(
        "wide_linear(Tensor x, Tensor weight) -> Tensor",
        lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]),
    )
    define(
        "wide_rows(Tensor ids, Tensor table) -> Tensor",
        lambda ids, table: table.new_empty(ids.shape[0], table.shape[1]),
    )
    define(
        "packed_linear(Tensor x, Tensor values, Tensor scales, Tensor? zeros, Tensor? ids, int outputs, "
        "int element, int scale) -> Tensor",
        lambda x, values, scales, zeros, ids, outputs, *_: x.new_empty(
            (x if ids is None else ids).shape[0], outputs
        ),
    )
    shims.call_directly([getattr(torch.ops.aotc, name).default for name in _OPERATORS])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`. In 16 bits only one row is ours, since torch may have matrix instructions for more."""
    suits = x.dtype == torch.float32 or (x.dtype in _SIXTEEN_BITS and _is_one_row(x))
    if not (suits and _is_large_matrix(weight)):
        return any_size.linear(x, weight, bias)
    return finished(_products(x, weight), bias, x.dtype)


def scaled_linear(x: Tensor, weight: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    """`linear` for int8 values with a scale for each output, which makes no widened copy of them."""
    values, scale = weight
    return finished(_products(x, values) * scale, bias, x.dtype)


def embedding(table: Tensor, ids: Tensor, *args: object, **kwargs: object) -> Tensor:
    """`embedding`. Its other arguments only affect gradients."""
    if table.dtype != torch.float32 or not _is_large_matrix(table):
        return torch.ops.aten.embedding.default(table, ids, *args, **kwargs)
    rows = torch.ops.aotc.wide_rows(contiguous(ids.long().reshape(-1, 1)), contiguous(table))
    return rows.view(*ids.shape, table.shape[1])


def _is_one_row(x: Tensor) -> bool:
    return statically_known_true(x.numel() == x.shape[-1])


def _is_large_matrix(weight: Tensor) -> bool:
    return weight.dim() == 2 and statically_known_true(weight.numel() >= _LEAST_ELEMENTS)


def _products(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.aotc.wide_linear(float_rows(x), contiguous(weight)).view(*x.shape[:-1], weight.shape[0])


def float_rows(x: Tensor) -> Tensor:
    """`x` as the kernels take it."""
    return contiguous(x.float().reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def finished(products: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A layer's result, from a kernel's."""
    return (products if bias is None else products + bias).to(dtype)
