"""Chooses the code for quantized and expert linears: a format's own kernels, or else its `dequantize`.

A format's kernel for `cpu` is a function like `GpuKernels.linear`, used where aotc has C++ for the target.
Its kernel for `cuda` is a class like `GpuKernels`, which is made with the keywords `overlap` and `tuned`,
and with the `layout` of a format that has one. On a CPU, `cpu/packed.py` serves every such format.
`GpuLinears` leaves its experts to `GpuExperts`.
"""

import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from aotc.compiler.backend.cpu import packed
from aotc.compiler.backend.gpu.expert_fusion import TOP_CHOICES
from aotc.compiler.backend.gpu.head_fusion import SPLIT_HEADS
from aotc.compiler.backend.gpu.row_fusion import ROW_LINEAR
from aotc.compiler.backend.gpu.strip_fusion import STRIP_LINEAR, SUMMED_NORM
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR
from aotc.quant.format import find_format
from aotc.quant.operators import dequantized, dequantized_experts


class GpuKernels(Protocol):
    """Launches kernels on the tensors of a packed `weight`. It is traced, and reads no value on the host."""

    def linear(self, x: Tensor, weight: Sequence[Tensor], bias: Tensor | None) -> Tensor:
        """As `aotc.quant.operators.quantized_linear`."""

    def expert_linear(
        self, x: Tensor, weight: Sequence[Tensor], ids: Tensor, shares: Tensor | None
    ) -> Tensor:
        """As `aotc.layers.experts.expert_linear`."""

    def row_linear(
        self, x: Tensor, weight: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype, **fused: Any
    ) -> Tensor:
        """A linear of one row, with the neighbours that `gpu/row_fusion.py` has folded into it."""


def cpu_lowerings(has_kernels: bool) -> dict[str, Callable[..., Tensor]]:
    """What stands in for each operator on a CPU. Experts that `packed.py` cannot serve are cuts there."""

    def linear(x: Tensor, weight: Sequence[Tensor], format: str, bias: Tensor | None) -> Tensor:
        if has_kernels and (layout := find_format(format).layout):
            return packed.linear(layout, x, weight, bias)
        place = find_format(format).kernels.get("cpu") if has_kernels else None
        return pkgutil.resolve_name(place)(x, weight, bias) if place else _widened(x, weight, format, bias)

    return {QUANTIZED_LINEAR: linear, EXPERT_LINEAR: packed.expert_linear}


def gpu_lowerings(overlap: bool, tuned: bool) -> dict[str, Callable[..., Any]]:
    """What stands in for each operator on a GPU. The arguments are as for `GpuLinears`."""
    from aotc.compiler.backend.compat.any_size import contiguous
    from aotc.compiler.backend.gpu.activations import index_select
    from aotc.compiler.backend.gpu.convolutions import conv2d
    from aotc.compiler.backend.gpu.experts import GpuExperts
    from aotc.compiler.backend.gpu.heads import split_heads
    from aotc.compiler.backend.gpu.linears import GpuLinears, matmul
    from aotc.compiler.backend.gpu.norms import batch_norm, group_norm, rms_norm
    from aotc.compiler.backend.gpu.strips import strip_linear, summed_norm

    plain, experts = GpuLinears(overlap, tuned), GpuExperts(overlap, tuned)

    def kernels(format: str | None) -> GpuLinears | GpuKernels | None:
        if format is None:
            return plain
        found = find_format(format)
        if "cuda" not in found.kernels:
            return None
        layout = {"layout": found.layout} if found.layout else {}
        return pkgutil.resolve_name(found.kernels["cuda"])(overlap=overlap, tuned=tuned, **layout)

    def linear(x: Tensor, weight: Sequence[Tensor], format: str, bias: Tensor | None) -> Tensor:
        found = kernels(format)
        return found.linear(x, weight, bias) if found else _widened(x, weight, format, bias)

    def expert_linear(
        x: Tensor,
        weight: Sequence[Tensor],
        format: str | None,
        ids: Tensor,
        shares: Tensor | None,
        transposed: bool,
        **fused: Any,
    ) -> Tensor:
        found = kernels(format)
        if isinstance(found, GpuLinears):
            stored = [contiguous(weight[0].mT)] if transposed else weight
            return experts.linear(x, stored, found.layout, ids, shares, **fused)
        if found:
            return found.expert_linear(x, weight, ids, shares)
        assert format
        wide = dequantized_experts(weight, format, x).to(fused.get("dtype", x.dtype))
        return experts.linear(x, [wide], None, ids, shares, **fused)

    def row_linear(format: str | None = None, **arguments: Any) -> Tensor:
        found = kernels(format)
        assert found, "only a format with kernels is fused"
        return found.row_linear(**arguments)

    return {
        QUANTIZED_LINEAR: linear,
        EXPERT_LINEAR: expert_linear,
        TOP_CHOICES: experts.top_choices,
        ROW_LINEAR: row_linear,
        STRIP_LINEAR: partial(strip_linear, overlap=overlap),
        SUMMED_NORM: partial(summed_norm, overlap=overlap),
        SPLIT_HEADS: partial(split_heads, overlap=overlap),
        "aten.matmul.default": matmul,
        "aten.index_select.default": index_select,
        "aten.batch_norm.default": batch_norm,
        "aten.conv2d.default": conv2d,
        "aten.group_norm.default": group_norm,
        "aten.rms_norm.default": rms_norm,
    }


def _widened(x: Tensor, weight: Sequence[Tensor], format: str, bias: Tensor | None) -> Tensor:
    return torch.ops.aten.linear.default(x, dequantized(weight, format, x), bias)
