# mypy: ignore-errors
"""Runs Inductor up to the point where it would call the C++ compiler. Private torch calls live here."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch._export.utils import _compiling_state_context
from torch._inductor import codecache, config, cpu_vec_isa
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.compile_fx import compile_fx_aot
from torch._inductor.utils import ALIGN_BYTES

from aotc.compiler.backend import prebuilt
from aotc.compiler.backend.compat import any_size, numerics, openmp, shims, strides
from aotc.compiler.backend.compat.graph import Traced, guards_of
from aotc.compiler.backend.cpu import weights
from aotc.compiler.backend.cxx import Sources, has_own_kernels
from aotc.errors import BuildError
from aotc.platform.target import Target

_VECTOR_SETS = {"x86-64-v3": "VecAVX2", "x86-64-v4": "VecAVX512", "aarch64": "VecNEON"}


def configure(target: Target) -> None:
    """Sets this process up to generate code for `target`, and for nothing that it finds on this machine."""
    torch.set_grad_enabled(False)
    any_size.install()
    strides.install()
    numerics.install()
    if has_own_kernels(target):
        weights.install()

    config.cpp.dynamic_threads = True
    config.cpp.threads = 16  # only what Inductor plans for: it decides how many loops are split
    _keep_small_loops_serial()
    config.cpp.vec_isa_ok = True
    vector_sets = [getattr(cpu_vec_isa, _VECTOR_SETS[target.name])()] if target.name in _VECTOR_SETS else []
    cpu_vec_isa.valid_vec_isa_list = lambda: vector_sets
    cpu_vec_isa.VecISA.check_build = lambda self, code: False

    config.aot_inductor.embed_kernel_binary = True
    config.shape_padding = False  # it times matmuls on the device, and copies weights on every call
    config.size_asserts = False
    _share_no_size_arrays()
    # The runtime checks every call, and these checks take longer to compile than the rest of a wrapper.
    CppWrapperCpu.generate_input_output_runtime_checks = lambda self: self.prefix.writeline(
        "static constexpr bool _check_aoti_runtime_check_inputs_env() { return false; } "
        "static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}"
    )


def _keep_small_loops_serial() -> None:
    """With a dynamic thread count Inductor splits every loop, even one that is known to be tiny."""
    decide = CppKernel.decide_parallel_depth

    def decide_by_size(kernel: Any, *args: Any) -> Any:
        with config.patch(
            {"cpp.dynamic_threads": any(sympy.sympify(size).free_symbols for size in kernel.call_ranges)}
        ):
            return decide(kernel, *args)

    CppKernel.decide_parallel_depth = decide_by_size


def _share_no_size_arrays() -> None:
    """Inductor shares a wrapper's arrays by the address of a temporary, so its code differs each run."""
    declare = CppWrapperCpu.codegen_int_array_var

    def declare_anew(wrapper: Any, *args: Any, **kwargs: Any) -> str:
        wrapper.codegen_int_array_var_cache.clear()
        return declare(wrapper, *args, **kwargs)

    CppWrapperCpu.codegen_int_array_var = declare_anew


def generate(traced: Traced, safer: bool) -> tuple[Sources, torch.fx.GraphModule]:
    """The C++, the constants and the GPU kernels for a graph, and that graph as Inductor rewrote it."""
    # Between kernels of one row, a launch costs more than its work, so RoPE of q and of k share one.
    combining = config.patch(combo_kernels=traced.is_one_row, combo_kernels_pointwise_only=True)
    captured: list[tuple[str, dict[str, bytes], tuple[int, ...], torch.fx.GraphModule]] = []

    def capture(graph: Any, wrapper: str, kernels: str, foreign_calls: str | None, **_: Any) -> str:
        if foreign_calls:
            raise _unsupported(foreign_calls)
        blobs = {"_binary_constants_bin": _constants(graph), **_cubins(wrapper)}
        code = _replace_interface(wrapper) + openmp.catch_failed_checks(kernels)
        captured.append((code, blobs, shims.widened_inputs(graph), graph.module))
        return "unused.so"

    codecache.CudaKernelParamCache.cache_clear()
    with (
        mock.patch.object(codecache.AotCodeCompiler, "compile", capture),
        _compiling_state_context(),
        combining,
        config.patch(numerics.SAFER if safer else {}),
    ):
        compile_fx_aot(traced.module, traced.inputs)
    [(code, blobs, widens, rewritten)] = captured
    return Sources(code, blobs, guards_of(traced), widens), rewritten


def _replace_interface(wrapper: str) -> str:
    """`wrapper` with our own functions in place of the part that `prebuilt` has compiled already."""
    before, found, after = wrapper.partition(textwrap.dedent(prebuilt.interface_code()).strip())
    if not found:
        raise BuildError(
            f"torch {torch.__version__} generates C++ of a form that aotc does not know",
            "install a tested torch, which aotc doctor names, or build with -O0",
        )
    return before + strides.CODE + after


def _constants(graph: Any) -> bytes:
    """Tensors that the graph holds, laid out as the wrapper reads them."""
    tensors = [graph.get_original_value_of_constant(name) for name in graph.constants]
    alignment = 1 if all(tensor.is_cuda for tensor in tensors) else ALIGN_BYTES
    parts = [bytes(tensor.untyped_storage().cpu()) if tensor.numel() else b"" for tensor in tensors]
    return b"".join(part + bytes(-len(part) % alignment) for part in parts)


def _cubins(wrapper: str) -> dict[str, bytes]:
    return {
        f"__{name}": Path(kernel["cubin_path"]).read_bytes()
        for name, kernel in codecache.CudaKernelParamCache.cache.items()
        if re.search(rf"\b__{name}_start\b", wrapper)
    }


def _unsupported(foreign_calls: str) -> BuildError:
    """The error for operators that a wrapper could call only through torch's dispatcher."""
    names = sorted({call["node"]["target"] for call in json.loads(foreign_calls)["nodes"]})
    return BuildError(
        f"Inductor has no native code for {', '.join(names)}",
        "list the operator under `cuts` in a recipe, or build with -O0",
    )
