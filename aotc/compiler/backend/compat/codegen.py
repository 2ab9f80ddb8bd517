"""Runs Inductor up to the point where it would call the C++ compiler."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch._export.utils import _compiling_state_context
from torch._inductor import ir
from torch._inductor.codecache import CudaKernelParamCache
from torch._inductor.compile_fx import compile_fx_aot
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import ALIGN_BYTES

from aotc.compat.patches import Patch, around, given, patched, value
from aotc.compiler.backend.compat import numerics, openmp, shims, strides
from aotc.compiler.backend.compat.any_size import example_of
from aotc.compiler.backend.compat.graph import Traced, guards_of
from aotc.compiler.backend.compat.rewrites import not_found, replace_interface
from aotc.compiler.backend.cxx import Sources
from aotc.errors import BuildError

_COMPILE = Patch(
    "torch._inductor.codecache:AotCodeCompiler.compile",
    "aotc runs the C++ compiler itself, for the target and not for this machine",
    given,
)
_MOST_COMBINED_ROWS = 64


def _as_it_is_read(convert: Callable[..., object], cls: type, view: ir.BaseView) -> object:
    base = getattr(view.unwrap_view(), "data", None)
    if isinstance(view, ir.PermuteView) and isinstance(base, ir.ComputedBuffer):
        base.decide_layout()
    return convert(cls, view)


def _translated_once(
    known: dict[object, object],
    translate: Callable[..., object],
    kernel: object,
    arguments: dict[str, object],
    *rest: object,
) -> object:
    # The translation takes no notice of a tensor's sizes, nor of the value of a dynamic size.
    forms = [
        (
            name,
            each.get_dtype() if isinstance(each, ir.IRNode) else getattr(each, "dtype", None) or repr(each),
        )
        for name, each in sorted(arguments.items())
    ]
    key = (id(kernel), *forms, repr(rest))
    if key not in known:
        known[key] = translate(kernel, arguments, *rest)
    return known[key]


_TRANSLATING = Patch(
    "torch._higher_order_ops.triton_kernel_wrap:generate_ttir",
    "each of four passes translates one of aotc's kernels again, only to see which tensors it writes to",
    around(_translated_once),
)
_FOR_IMAGES = (
    Patch(
        "torch._inductor.ir:ExternKernel.convert_to_reinterpret_view",
        "it gives a buffer the layout that a permuted view of it should have, and must then copy it",
        around(_as_it_is_read),
    ),
    Patch(
        "torch._inductor.config:force_layout_optimization",
        "images cross cuts as channels-last, which it would give up for dynamic sizes or few convolutions",
        value(True),
    ),
    Patch(
        "torch._inductor.config:loop_ordering_after_fusion",
        "a loop over an image would take the order of a norm's reduction, even where the two cannot fuse",
        value(False),
    ),
    Patch(
        "torch._inductor.config:triton.coalesce_tiling_analysis",
        "it takes a sixth of the time for an image of any size, whose channels are innermost already",
        value(False),
    ),
)
_COMBINING = (
    Patch(
        "torch._inductor.config:combo_kernels",
        "between kernels of one row, a launch costs more than its work, so RoPE of q and of k share one",
        given,
    ),
    Patch(
        "torch._inductor.config:combo_kernels_pointwise_only",
        "only those pointwise kernels are meant to share a launch",
        value(True),
    ),
)


def generate(traced: Traced, safer: bool) -> tuple[Sources, torch.fx.GraphModule]:
    """The C++, the constants and the GPU kernels for a graph, and that graph as Inductor rewrote it."""
    captured: list[tuple[Sources, torch.fx.GraphModule]] = []

    def capture(
        cls: type, graph: GraphLowering, wrapper: str, kernels: str, foreign_calls: str | None, **_: object
    ) -> str:
        if foreign_calls:
            raise _unsupported(foreign_calls)
        blobs = {"_binary_constants_bin": _constants(graph), **cubins(wrapper)}
        code = replace_interface(wrapper, strides.CODE) + openmp.catch_failed_checks(kernels)
        assert isinstance(graph.module, torch.fx.GraphModule)
        captured.append((Sources(code, blobs, (), shims.widened_inputs(graph)), graph.module))
        return "unused.so"

    CudaKernelParamCache.cache_clear()
    with (
        patched([_COMPILE], capture),
        _compiling_state_context(),
        patched([_TRANSLATING], {}),
        patched(_COMBINING, traced.is_one_row and not _has_many_rows(traced.module)),
        patched(_FOR_IMAGES if _convolves_images(traced.module) else ()),
        patched(numerics.SAFER if safer else ()),
    ):
        compile_fx_aot(traced.module, list(traced.inputs))
    [(sources, rewritten)] = captured
    return replace(sources, guards=guards_of(traced)), rewritten


def _has_many_rows(module: torch.fx.GraphModule) -> bool:
    """Whether a linear layer of one row only scales many others. Large loops are slower when combined."""
    products = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    rows = [example_of(node.meta["val"].shape[0]) for node in module.graph.nodes if node.target in products]
    return max(rows, default=0) > _MOST_COMBINED_ROWS


def _convolves_images(module: torch.fx.GraphModule) -> bool:
    convolutions = module.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    return any(node.meta["val"].dim() == 4 for node in convolutions)


def _constants(graph: GraphLowering) -> bytes:
    """Tensors that the graph holds, laid out as the wrapper reads them."""
    tensors = [graph.get_original_value_of_constant(name) for name in graph.constants]
    alignment = 1 if all(tensor.is_cuda for tensor in tensors) else ALIGN_BYTES
    parts = [bytes(tensor.untyped_storage().cpu()) if tensor.numel() else b"" for tensor in tensors]
    return b"".join(part + bytes(-len(part) % alignment) for part in parts)


def cubins(wrapper: str) -> dict[str, bytes]:
    """The GPU kernels that Inductor has just compiled and that `wrapper` embeds, by their symbols."""
    compiled = CudaKernelParamCache.cache
    found = {
        f"__{name}": Path(kernel["cubin_path"]).read_bytes()
        for name, kernel in compiled.items()
        if re.search(rf"\b__{name}_start\b", wrapper)
    }
    if compiled and not found:
        raise not_found("the symbols of its GPU kernels")
    return found


def _unsupported(foreign_calls: str) -> BuildError:
    """The error for operators that a wrapper could call only through torch's dispatcher."""
    names = sorted({call["node"]["target"] for call in json.loads(foreign_calls)["nodes"]})
    return BuildError(
        f"Inductor has no native code for {', '.join(names)}",
        "list the operator under `cuts` in a recipe, or build with -O0",
    )
