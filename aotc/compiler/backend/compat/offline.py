"""Lets Inductor compile Triton kernels for a GPU from its description alone.

The stand-ins replace parts of torch and Triton for good, so only a worker process may install them.
"""

from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_heuristics
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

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


def _answering(answer: object) -> Any:
    return lambda *args, **kwargs: answer
