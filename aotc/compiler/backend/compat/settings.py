"""Sets Inductor up to generate the same code for a target on any machine."""

import traceback
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import cpu_vec_isa
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.hub import _Faketqdm

from aotc.compat.patches import Patch, around, given, install, patched, returning, value
from aotc.compiler.backend.compat import numerics, strides
from aotc.compiler.backend.compat.any_size import allow_any_size
from aotc.compiler.trace.compat.quick_sizes import QUICK_SIZES
from aotc.platform.target import Target

_VECTOR_SETS = {
    "x86-64-v3": cpu_vec_isa.VecAVX2,
    "x86-64-v4": cpu_vec_isa.VecAVX512,
    "aarch64": cpu_vec_isa.VecNEON,
}


def configure(target: Target) -> None:
    """Sets this process up to generate code for `target`, and for nothing that it finds on this machine."""
    torch.set_grad_enabled(False)
    allow_any_size()
    install((*strides.PATCHES, *numerics.AS_EAGER, *QUICK_SIZES, *_PATCHES))
    vector_sets = [_VECTOR_SETS[target.name]()] if target.name in _VECTOR_SETS else []
    install([_VALID_VECTOR_SETS], lambda: vector_sets)


def _split_by_size(decide: Callable[..., object], kernel: CppKernel, *args: object) -> object:
    is_dynamic = any(sympy.sympify(size).free_symbols for size in kernel.call_ranges or ())
    with patched([_DYNAMIC_THREADS], is_dynamic):
        return decide(kernel, *args)


def _declare_anew(
    declare: Callable[..., str], wrapper: CppWrapperCpu, *args: object, **kwargs: object
) -> str:
    wrapper.codegen_int_array_var_cache.clear()
    return declare(wrapper, *args, **kwargs)


def _once_if_double(lower: Callable[..., Any], *args: object, **kwargs: object) -> object:
    result = lower(*args, **kwargs)
    if result.get_dtype() == torch.float64 and result.get_device().type == "cuda":
        result.realize()
    return result


def _no_input_checks(wrapper: CppWrapperCpu) -> None:
    wrapper.prefix.writeline(
        "static constexpr bool _check_aoti_runtime_check_inputs_env() { return false; } "
        "static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}"
    )


_NOT_THIS_MACHINE = "the target names the instruction set, so Inductor need not probe this machine"
_VALID_VECTOR_SETS = Patch("torch._inductor.cpu_vec_isa:valid_vec_isa_list", _NOT_THIS_MACHINE, given)
_DYNAMIC_THREADS = Patch(
    "torch._inductor.config:cpp.dynamic_threads", "a loop of a fixed size is split only if it is large", given
)
_PATCHES = (
    Patch("torch._inductor.config:cpp.vec_isa_ok", _NOT_THIS_MACHINE, value(True)),
    Patch("torch._inductor.cpu_vec_isa:VecISA.check_build", _NOT_THIS_MACHINE, returning(False)),
    Patch(
        "torch._inductor.config:cpp.dynamic_threads",
        "the number of threads is known only when the code runs",
        value(True),
    ),
    Patch(
        "torch._inductor.config:cpp.threads",
        "it decides how many loops are split, and would be this machine's number of cores",
        value(16),
    ),
    Patch(
        "torch._inductor.codegen.cpp:CppKernel.decide_parallel_depth",
        "with a dynamic thread count Inductor splits every loop, even one that is known to be tiny",
        around(_split_by_size),
    ),
    Patch(
        "torch._inductor.config:aot_inductor.embed_kernel_binary",
        "an artifact is one file, so it must hold its GPU kernels",
        value(True),
    ),
    Patch(
        "torch._inductor.config:shape_padding",
        "it times matmuls on the device, and copies weights on every call",
        value(False),
    ),
    Patch(
        "torch.fx:GraphModule.print_readable",
        "Inductor prints each graph seven times for logs that are off, which is slow for dynamic sizes",
        returning(""),
    ),
    *[
        Patch(
            "torch._inductor.lowering:lowerings",
            "it is so slow in float64 that a `cat` or a broadcast must not repeat it for each element",
            around(_once_if_double),
            key=getattr(torch.ops.aten, name).default,
        )
        for name in ("sin", "cos", "exp", "log")
    ],
    *[
        Patch(
            f"{module}:tqdm",
            "even a hidden progress bar starts a thread, and makes a lock that forked workers would share",
            value(_Faketqdm),
        )
        for module in ("torch.fx.interpreter", "torch._inductor.async_compile")
    ],
    Patch(
        "torch.utils._traceback:CapturedTraceback.summary",
        "torch formats a stack for each node, which would only name the interpreter of the piece",
        returning(traceback.StackSummary()),
    ),
    Patch("torch._inductor.config:size_asserts", "the runtime checks the sizes of every call", value(False)),
    Patch(
        "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.codegen_int_array_var",
        "Inductor shares a wrapper's arrays by the address of a temporary, so its code would differ each run",
        around(_declare_anew),
    ),
    Patch(
        "torch._inductor.codegen.cpp_wrapper_cpu:CppWrapperCpu.generate_input_output_runtime_checks",
        "the runtime checks every call, and these checks take longer to compile than the rest of a wrapper",
        value(_no_input_checks),
    ),
)
