# mypy: ignore-errors
"""Keeps torch from assuming more about a dynamic size than the code needs, above all that it is not 1.

torch asks about sizes wherever one could save a copy or suit a layout, and each answer for the example size
becomes a guard. What is installed here takes the general path, which is right for every size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.fx.experimental._config
from torch._inductor import ir, lowering
from torch._prims_common import canonicalize_dims, infer_size, is_contiguous_for_memory_format_or_false
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import ShapeEnv


def install() -> None:
    """Changes how this process traces, for good."""
    torch.fx.experimental._config.backed_size_oblivious = True
    view_strides = fake_impls._compute_stride

    def general_view_strides(shape: Any, strides: Any, new_shape: Any, size_oblivious: bool = True) -> Any:
        return view_strides(shape, strides, new_shape, size_oblivious=True)

    def reshape(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        shape = infer_size(shape, x.numel())
        if general_view_strides(x.shape, x.stride(), shape) is None:
            x = contiguous(x)
        return x.view(shape)

    def flatten(x: torch.Tensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
        first, last = canonicalize_dims(x.dim(), (start_dim, end_dim))
        return reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))

    fake_impls._compute_stride = general_view_strides
    aten, composite = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
    aten.reshape.default.py_impl(composite)(reshape)
    aten.flatten.using_ints.py_impl(composite)(flatten)
    aten.contiguous.default.py_impl(composite)(contiguous)

    # These only choose a memory layout, and the one that suits the example size works for the others.
    for name in ("_select_conv_backend", "_conv_determine_backend_memory_format"):
        setattr(torch._C, name, _unguarded(getattr(torch._C, name)))
    ir.argsort, ir.argsort_sym = _unguarded(ir.argsort), _unguarded(ir.argsort_sym)
    ir.Layout.is_stride_ordered = _unguarded(ir.Layout.is_stride_ordered)
    as_view = _unguarded(ir.ExternKernel.convert_to_reinterpret_view)
    ir.ExternKernel.convert_to_reinterpret_view = staticmethod(as_view)
    lowering.lowerings[aten.bmm.default] = _unguarded(lowering.lowerings[aten.bmm.default])


def contiguous(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    """`x.contiguous()`, which copies unless `x` is contiguous at every size."""
    if is_contiguous_for_memory_format_or_false(x, memory_format=memory_format):
        return x
    return x.clone(memory_format=memory_format)


def _unguarded(function: Callable[..., Any]) -> Callable[..., Any]:
    shape_env = ShapeEnv()  # any will do: suppression holds for the whole thread

    def call(*args: Any, **kwargs: Any) -> Any:
        with shape_env.suppress_guards():
            return function(*args, **kwargs)

    return call
