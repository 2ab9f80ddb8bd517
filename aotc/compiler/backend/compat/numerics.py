"""Turns off what Inductor does that changes results, and holds the settings for a second, safer attempt."""

from collections.abc import Callable

import sympy
import torch
from torch._inductor.index_propagation import TypedExpr
from torch.utils._sympy.functions import ModularIndexing

from aotc.compat.patches import Patch, around, given, returning, value

_LARGEST_INDEX_FACTOR = 1 << 15


def _unless_negative(
    simplify: Callable[..., object], cls: type, base: sympy.Expr, divisor: sympy.Expr, modulus: sympy.Expr
) -> object:
    result = simplify(cls, base, divisor, modulus)
    if base.is_Add and isinstance(result, ModularIndexing) and not result.args[0].is_nonnegative:
        return None
    return result


def _unless_large(fold: Callable[..., object], x: TypedExpr, y: TypedExpr) -> object:
    is_large = any(each.is_constant() and abs(each.expr) > _LARGEST_INDEX_FACTOR for each in (x, y))
    return NotImplemented if is_large else fold(x, y)


def _unless_narrow(
    cast: Callable[..., object], value: TypedExpr, dtype: torch.dtype, *args: object, **kwargs: object
) -> object:
    return NotImplemented if dtype.itemsize < 4 else cast(value, dtype, *args, **kwargs)


_OVERRUNS = "a buffer's size is worked out from strides that a later pass changes, which overruns the heap"
_DROPS_CASTS = "a fused loop would keep 16-bit values in float32, and so drop the casts that the model wrote"
_FOLDS_INTO_INDEX = "Inductor folds constants and `arange` into indices, which have 32 bits in a GPU kernel"
AS_EAGER = (
    Patch(
        "torch._inductor.config:pattern_matcher",
        "it matches graphs that it should not: softmax on any axis as attention, a cumsum of any dtype",
        value(False),
    ),
    Patch(
        "torch._inductor.fx_passes.joint_graph:lazy_init",
        "it would spend seconds tracing the patterns that are turned off",
        returning(None),
    ),
    Patch(
        "torch._inductor.config:joint_graph_constant_folding",
        "it takes x * 0 for 0 and x + 0 for x, which NaN and -0.0 make untrue",
        value(False),
    ),
    Patch("torch._inductor.config:comprehensive_padding", _OVERRUNS, value(False)),
    Patch("torch._inductor.config:inplace_padding", _OVERRUNS, value(False)),
    Patch("torch._inductor.config:emulate_precision_casts", _DROPS_CASTS, value(True)),
    Patch("torch._inductor.codegen.cpp:CppKernel.cache_dtype_convert", _DROPS_CASTS, returning(None)),
    Patch(
        "torch._inductor.config:eager_numerics.division_rounding",
        "Triton's own division is an approximation",
        value(True),
    ),
    Patch(
        "torch._inductor.runtime.compile_tasks:_set_triton_libdevice_path_impl",
        "with emulated casts, it would take the libdevice of this machine's CUDA toolkit, if it has one",
        returning(None),
        since="2.13",
    ),
    Patch(
        "torch._inductor.codegen.cpp:CppVecOverrides.expm1",
        "Inductor's is exp(x) - 1, which is 0 for a small x, and so is ELU",
        value(lambda x: f"{x}.expm1()"),
    ),
    Patch(
        "torch.utils._sympy.functions:ModularIndexing.eval",
        "it drops whole periods from an index even if the rest is negative, where C's `%` differs",
        around(_unless_negative),
    ),
    Patch("torch._inductor.index_propagation:SymPyOps.add", _FOLDS_INTO_INDEX, around(_unless_large)),
    Patch("torch._inductor.index_propagation:SymPyOps.sub", _FOLDS_INTO_INDEX, around(_unless_large)),
    Patch("torch._inductor.index_propagation:SymPyOps.mul", _FOLDS_INTO_INDEX, around(_unless_large)),
    Patch(
        "torch._inductor.index_propagation:SymPyOps.to_dtype",
        "a value that is folded into an index takes no notice of a cast to 8 or 16 bits",
        around(_unless_narrow),
    ),
)
MERGE_MOMENTS = Patch(
    "torch._inductor.runtime.triton_helpers:welford_combine",
    "it squares a mean before it weighs an unused lane by 0, so the variance of large values is NaN",
    given,
)

_SAFER_SETTINGS = {
    "allow_buffer_reuse": False,
    "constant_and_index_propagation": False,
    "cpp.simdlen": 1,
    "inplace_buffers": False,
    "layout_optimization": False,
    "max_fusion_size": 1,
    "pick_loop_orders": False,
    "realize_opcount_threshold": 0,
    "split_reductions": False,
}
SAFER = tuple(
    Patch(
        f"torch._inductor.config:{name}", "each operator gets one plain loop and one buffer", value(setting)
    )
    for name, setting in _SAFER_SETTINGS.items()
)
