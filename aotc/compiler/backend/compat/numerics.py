# mypy: ignore-errors
"""Turns off what Inductor does that changes results, and holds the settings for a second, safer attempt."""

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.codegen.cpp import CppKernel, CppVecOverrides
from torch._inductor.fx_passes import joint_graph
from torch._inductor.index_propagation import SymPyOps
from torch._inductor.runtime import compile_tasks
from torch.utils._sympy.functions import ModularIndexing

# One plain loop for each operator, each into a buffer of its own.
SAFER = {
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
_LARGEST_INDEX_FACTOR = 1 << 15


def install() -> None:
    """Changes how this process compiles, for good."""
    # Its patterns match graphs that they should not: softmax on any axis as attention, a cumsum of any dtype.
    config.pattern_matcher = False
    joint_graph.lazy_init = lambda *args, **kwargs: None  # which would spend seconds tracing those patterns
    # It takes x * 0 for 0 and x + 0 for x, which NaN and -0.0 make untrue.
    config.joint_graph_constant_folding = False
    # Each has a buffer's size worked out from strides that a later pass changes, and overruns the heap.
    config.comprehensive_padding = config.inplace_padding = False

    # A fused loop would keep 16-bit values in float32, and so drop the casts that the model wrote.
    config.emulate_precision_casts = True
    CppKernel.cache_dtype_convert = lambda *args: None
    config.eager_numerics.division_rounding = True
    # That emulation would also take the libdevice of this machine's CUDA toolkit, if it has one.
    compile_tasks._set_triton_libdevice_path_impl = lambda: None

    # Its own is exp(x) - 1, which is 0 for a small x, and so is ELU.
    CppVecOverrides.expm1 = staticmethod(lambda x: f"{x}.expm1()")

    _keep_indices_positive()
    _keep_values_out_of_indices()


def _keep_indices_positive() -> None:
    """sympy drops whole periods from an index, even if the rest is negative, where C's `%` differs."""
    simplify = ModularIndexing.eval.__func__

    def careful(cls: type, base: Any, divisor: Any, modulus: Any) -> Any:
        result = simplify(cls, base, divisor, modulus)
        if base.is_Add and isinstance(result, ModularIndexing) and not result.args[0].is_nonnegative:
            return None
        return result

    ModularIndexing.eval = classmethod(careful)


def _keep_values_out_of_indices() -> None:
    """Inductor folds arithmetic on constants and `arange` into indices.

    An index takes no notice of a cast, and a GPU kernel works it out in 32 bits.
    """
    for name in ("add", "sub", "mul"):
        setattr(SymPyOps, name, staticmethod(_unless_large(getattr(SymPyOps, name))))
    cast = SymPyOps.to_dtype

    def unless_narrow(value: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented if dtype.itemsize < 4 else cast(value, dtype, *args, **kwargs)

    SymPyOps.to_dtype = staticmethod(unless_narrow)


def _unless_large(fold: Any) -> Any:
    def careful(x: Any, y: Any) -> Any:
        is_large = any(each.is_constant() and abs(each.expr) > _LARGEST_INDEX_FACTOR for each in (x, y))
        return NotImplemented if is_large else fold(x, y)

    return careful
