"""Keeps torch from assuming more about a dynamic size than the code needs, above all that it is not 1.

torch asks about sizes wherever one could save a copy or suit a layout, and each answer for the example size
becomes a guard. What is installed here takes the general path, which is right for every size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch._prims_common import canonicalize_dims, infer_size, is_contiguous_for_memory_format_or_false
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from aotc.compat.patches import Patch, around, given, install, patched
from aotc.compiler.trace.compat.size_questions import PLAIN_DIVISION
from aotc.ops.dispatch import find_op


def allow_any_size() -> None:
    """Changes how this process traces, for good."""
    install([*_PATCHES, *PLAIN_DIVISION])
    install([_SIZE_OBLIVIOUS], True)
    aten, composite = torch.ops.aten, torch._C.DispatchKey.CompositeImplicitAutograd
    aten.reshape.default.py_impl(composite)(_reshape)
    aten.flatten.using_ints.py_impl(composite)(_flatten)
    aten.contiguous.default.py_impl(composite)(contiguous)


def contiguous(x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
    """`x.contiguous()`, which copies unless `x` is contiguous at every size."""
    if is_contiguous_for_memory_format_or_false(x, memory_format=memory_format):
        return x
    return x.clone(memory_format=memory_format)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`linear`, which would ask whether a slice is contiguous, as it is where another size is 1."""
    is_asked = x.dim() > 2 and any(isinstance(size, torch.SymInt) for size in x.shape)
    is_known = partial(is_contiguous_for_memory_format_or_false, memory_format=torch.contiguous_format)
    if bias is None or not is_asked or is_known(x):
        return torch.ops.aten.linear.default(x, weight, bias)
    return torch.matmul(x, weight.t()) + bias


def example_of(size: int | torch.SymInt) -> int:
    """The value that `size` is traced with. Reading it assumes nothing, so it may decide only speed."""
    return size if isinstance(size, int) else int(size.node.hint)


def _slice_scatter(
    x: torch.Tensor,
    src: torch.Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> torch.Tensor:
    """A choice between the two tensors at each place, if the slice is fixed.

    Inductor would copy into a view, and its test of whether a view overlaps itself guards on every size.
    """
    is_fixed = not any(isinstance(each, torch.SymInt) for each in (x.shape[dim], start, end, step))
    if not is_fixed or not (taken := range(x.shape[dim])[start:end:step]):
        return torch.slice_scatter(x, src, dim, start, end, step)
    offsets = torch.arange(-taken.start, x.shape[dim] - taken.start, device=x.device)
    nearest = (offsets // step).clamp(0, len(taken) - 1)
    is_taken = (nearest * step == offsets).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    return torch.where(is_taken, src.index_select(dim, nearest).to(x.dtype), x)


def _without_guards(name: str, *args: object, **kwargs: object) -> torch.Tensor:
    with ShapeEnv().suppress_guards():
        return find_op(name)(*args, **kwargs)


# These ask whether each size is 1, and only to choose a layout.
_ASK_FOR_A_LAYOUT = [
    f"aten.{name}.default" for name in ("group_norm", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
]
# What a piece is traced with in place of these operators.
STAND_INS: dict[str, Callable[..., torch.Tensor]] = {
    "aten.linear.default": linear,
    "aten.slice_scatter.default": _slice_scatter,
    **{name: partial(_without_guards, name) for name in _ASK_FOR_A_LAYOUT},
}


def _reshape(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    sizes = infer_size(tuple(shape), x.numel())
    if fake_impls._compute_stride(x.shape, x.stride(), sizes) is None:
        x = contiguous(x)
    return x.view(sizes)


def _flatten(x: torch.Tensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    first, last = canonicalize_dims(x.dim(), (start_dim, end_dim))
    return _reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def _general_view_strides(
    original: Callable[..., object], shape: object, strides: object, new: object, size_oblivious: bool = True
) -> object:
    return original(shape, strides, new, size_oblivious=True)


def _unguarded(function: Callable[..., object]) -> Callable[..., object]:
    shape_env = ShapeEnv()  # any will do: suppression holds for the whole thread

    def call(*args: object, **kwargs: object) -> object:
        with shape_env.suppress_guards():
            return function(*args, **kwargs)

    return call


def _guarded_if_need_be(lower: Callable[..., object], *args: object, **kwargs: object) -> object:
    try:
        return lower(*args, **kwargs)
    except KeyError:
        with patched([_SIZE_OBLIVIOUS], False):
            return lower(*args, **kwargs)


_SIZE_OBLIVIOUS = Patch(
    "torch.fx.experimental._config:backed_size_oblivious",
    "torch would ask whether each size is 1, and guard on the answer",
    given,
)
_LAYOUT_ONLY = "it only chooses a memory layout, and the one that suits the example size works for the others"
_PATCHES = (
    Patch(
        "torch._inductor.lowering:lowerings",
        "it fails where only a guard can place a slice's end, as for `x[n:]` with a sum for the size of `x`",
        around(_guarded_if_need_be),
        key=torch.ops.aten.slice.Tensor,
    ),
    Patch(
        "torch._subclasses.fake_impls:_compute_stride",
        "it would guard on whether a view is possible at the example size",
        around(_general_view_strides),
    ),
    Patch("torch._C:_select_conv_backend", _LAYOUT_ONLY, _unguarded),
    Patch("torch._C:_conv_determine_backend_memory_format", _LAYOUT_ONLY, _unguarded),
    Patch("torch._inductor.ir:argsort", _LAYOUT_ONLY, _unguarded),
    Patch("torch._inductor.ir:argsort_sym", _LAYOUT_ONLY, _unguarded),
    Patch("torch._inductor.ir:Layout.is_stride_ordered", _LAYOUT_ONLY, _unguarded),
    Patch("torch._inductor.ir:ExternKernel.convert_to_reinterpret_view", _LAYOUT_ONLY, _unguarded),
    Patch("torch._inductor.lowering:lowerings", _LAYOUT_ONLY, _unguarded, key=torch.ops.aten.bmm.default),
)
