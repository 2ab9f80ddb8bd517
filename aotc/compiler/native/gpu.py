"""Lets Inductor compile Triton kernels for a GPU: from its description alone, or timing them on it.

The stand-ins replace parts of torch and Triton for good, so only a worker process may install them.
"""

import contextlib
import copy
import math
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from aotc.bundle.errors import BuildError
from aotc.bundle.target import Target
from aotc.compiler.native.prebuilt import locked

# A usual card of each architecture: multiprocessors, threads on each, and KiB of shared memory for a block.
_CARDS = {
    (7, 0): (80, 2048, 96),
    (7, 5): (40, 1024, 64),
    (8, 0): (108, 2048, 163),
    (9, 0): (132, 2048, 227),
    (10, 0): (148, 2048, 227),
}
_OTHER_CARDS = (128, 1536, 99)
_LEAST_TILE = 512
_WIDEST_ROW = 4096


def pretend(target: Target) -> None:
    """Makes torch and Triton see a GPU of this architecture, with no driver and no device."""
    major, minor = target.capability
    processors, threads, shared = _CARDS.get((major, minor), _OTHER_CARDS)
    properties = SimpleNamespace(
        name=target.name,
        gcnArchName=target.name,
        major=major,
        minor=minor,
        multi_processor_count=processors,
        max_threads_per_multi_processor=threads,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        warp_size=32,
        total_memory=24 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared << 10,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "is_bf16_supported": major >= 8,
        "current_device": 0,
        "is_available": True,
        "set_device": None,
        "exchange_device": 0,
        "maybe_exchange_device": 0,
    }
    for name, answer in answers.items():
        setattr(CudaInterface, name, staticmethod(_answering(answer)))
    for name in ("get_device_properties", "current_device"):
        setattr(CudaInterface.Worker, name, staticmethod(_answering(answers[name])))
    # torch.cuda.is_available stays false: fake tensors would start the driver.
    for name in ("get_device_properties", "get_device_capability", "is_bf16_supported", "current_device"):
        setattr(torch.cuda, name, _answering(answers[name]))
    _triton.has_triton.cache_clear()

    driver = SimpleNamespace(
        get_current_target=_answering(GPUTarget("cuda", major * 10 + minor, 32)),
        get_current_device=_answering(0),
        get_current_stream=_answering(0),
        get_active_torch_device=_answering(torch.device("cuda", 0)),
    )
    triton.runtime.driver.set_active(driver)
    triton_heuristics.triton_helpers.set_driver_to_gpu = _answering(None)

    def load_nothing(kernel: Any) -> None:
        if kernel.metadata.shared > shared << 10:
            raise BuildError(
                f"the kernel {kernel.name} needs {kernel.metadata.shared} bytes of shared memory, "
                f"and {target.name} has {shared << 10}"
            )
        kernel._run = _answering(None)

    triton.compiler.CompiledKernel._init_handles = load_nothing
    config.joint_graph_constant_folding = False  # it runs operators on the device


def require(target: Target) -> None:
    """Checks that kernels for `target` can be timed here."""
    hint = f"build on an {target.name} GPU, or with -O2, which needs none"
    if not torch.cuda.is_available():
        raise BuildError("-O3 times kernels on the GPU, and torch finds none on this machine", hint)
    major, minor = torch.cuda.get_device_capability(0)
    if (major, minor) != target.capability:
        raise BuildError(f"-O3 times kernels on the GPU, and this machine's is sm_{major}{minor}", hint)


@contextlib.contextmanager
def timed(lock: Path) -> Iterator[None]:
    """Inductor tunes each kernel on the device, while no other worker does."""
    tune = PythonWrapperCodegen.generate_and_run_autotune_block

    def tune_alone(wrapper: Any) -> None:
        with locked(lock):
            tune(wrapper)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    with (
        config.patch(coordinate_descent_tuning=True, use_static_cuda_launcher=False),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", tune_alone),
    ):
        yield


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Inductor compiles one launch configuration for each kernel, and runs nothing."""
    tune, precompile = PythonWrapperCodegen.generate_and_run_autotune_block, CachingAutotuner.precompile

    def define_kernels(wrapper: Any) -> None:
        wrapper.kernel_autotune_calls.clear()
        tune(wrapper)

    def compile_one(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if kernel.configs:  # else an earlier job had the same kernel
            kernel.configs = [_choose(kernel)]
        precompile(kernel, *args, **kwargs)
        kernel.save_gpu_kernel(0, kernel.launchers[0])

    with (
        config.patch(dynamic_scale_rblock=False, use_static_cuda_launcher=False),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", define_kernels),
        mock.patch.object(CachingAutotuner, "precompile", compile_one),
    ):
        yield


def _choose(kernel: Any) -> Any:
    """The candidate that timing would most likely pick.

    Work that can fill the card wants tiles large enough for wide loads. Smaller work, such as a decode
    step's, is bound by latency: it wants many blocks, and rows that are reduced in one pass.
    """
    sizes, processors = kernel.size_hints, kernel.device_props.multi_processor_count
    if not sizes:  # a kernel of our own, which names its configuration
        return kernel.configs[0]

    def tile(candidate: Any, axis: str) -> int:
        return min(candidate.kwargs.get(f"{axis.upper()}BLOCK", sizes[axis]), sizes[axis])

    def blocks(candidate: Any) -> int:
        return math.prod(sizes[axis] // tile(candidate, axis) for axis in sizes if not axis.startswith("r"))

    for candidate in kernel.configs:
        if blocks(candidate) >= processors and math.prod(tile(candidate, a) for a in sizes) >= _LEAST_TILE:
            return candidate
    chosen = copy.deepcopy(max(kernel.configs, key=blocks))
    if kernel.heuristic_type == HeuristicType.REDUCTION and chosen.kwargs.get("XBLOCK") == 1:
        chosen.kwargs["R0_BLOCK"] = max(chosen.kwargs["R0_BLOCK"], min(sizes["r0_"], _WIDEST_ROW))
    return chosen


def _answering(answer: object) -> Any:
    return lambda *args, **kwargs: answer
