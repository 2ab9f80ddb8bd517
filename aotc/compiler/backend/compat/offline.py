"""Lets Inductor compile Triton kernels for a GPU from its description alone.

The stand-ins replace parts of torch and Triton for good, so only a worker process may install them.
"""

from collections.abc import Callable
from types import SimpleNamespace

import torch
import triton
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

from aotc.compat.patches import Patch, Replacement, around, given, install, returning
from aotc.errors import BuildError
from aotc.platform.target import Target

# A usual card of each architecture: multiprocessors, threads on each, and KiB of shared memory for a block.
_CARDS = {
    (7, 0): (80, 2048, 96),
    (7, 5): (40, 1024, 64),
    (8, 0): (108, 2048, 163),
    (9, 0): (132, 2048, 227),
    (10, 0): (148, 2048, 227),
}
_OTHER_CARDS = (128, 1536, 99)


def _answer_to(question: str) -> Replacement:
    return lambda original, answers: lambda *args, **kwargs: answers[question]


def _as_cudnn(
    answers: object, choose: Callable[..., object], x: torch.Tensor, weight: torch.Tensor, backend: object
) -> object:
    return choose(x, weight, torch._C._ConvBackend.Cudnn if x.is_cuda else backend)  # type: ignore[attr-defined]


_NO_DEVICE = "it would ask the driver, and a build needs no GPU"
_ASKED_OF_ALL = ("get_device_properties", "current_device")
_QUESTIONS = {
    "torch._dynamo.device_interface:CudaInterface.": (
        *_ASKED_OF_ALL,
        *("is_bf16_supported", "is_available", "set_device", "exchange_device", "maybe_exchange_device"),
    ),
    "torch._dynamo.device_interface:CudaInterface.Worker.": _ASKED_OF_ALL,
    # torch.cuda.is_available stays false: fake tensors would start the driver.
    "torch.cuda:": (*_ASKED_OF_ALL, "is_bf16_supported", "get_device_capability"),
}
_PATCHES = (
    *[
        Patch(owner + name, _NO_DEVICE, _answer_to(name))
        for owner in _QUESTIONS
        for name in _QUESTIONS[owner]
    ],
    Patch("torch._inductor.runtime.triton_helpers:set_driver_to_gpu", _NO_DEVICE, returning(None)),
    Patch(
        "torch._C:_conv_determine_backend_memory_format",
        "with no GPU it predicts a contiguous result, so each channels-last one of cuDNN's would be copied",
        around(_as_cudnn),
    ),
)
_LOAD = Patch("triton.compiler:CompiledKernel._init_handles", "it would load the kernel onto a GPU", given)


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
    install(_PATCHES, answers)
    _triton.has_triton.cache_clear()

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", major * 10 + minor, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda *args, **kwargs: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
    )
    triton.runtime.driver.set_active(driver)

    def load_nothing(kernel: triton.compiler.CompiledKernel) -> None:
        if kernel.metadata.shared > shared << 10:
            raise BuildError(
                f"the kernel {kernel.name} needs {kernel.metadata.shared} bytes of shared memory, "
                f"and {target.name} has {shared << 10}"
            )
        kernel._run = lambda *args, **kwargs: None

    install([_LOAD], load_nothing)
