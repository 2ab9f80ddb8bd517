"""Has CUDA load cuBLAS and the kernels of a first step while the weights are read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from aotc.runtime.sampling.sampler import greatest


@contextmanager
def preloading(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """CUDA loads each library and kernel at its first call, so another thread makes those calls meanwhile."""

    def call() -> None:
        # The first step makes the same calls, and reports what stops them.
        with suppress(RuntimeError):
            _call_once(device, dtype)

    thread = threading.Thread(target=call)
    # Python may refuse a new thread once the main one has ended.
    with suppress(RuntimeError):
        if device.type == "cuda":
            thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            thread.join()


@cache
def _call_once(device: torch.device, dtype: torch.dtype) -> None:
    with torch.cuda.device(device):
        square = torch.zeros(256, 256, dtype=dtype, device=device)
        tokens = greatest(torch.nn.functional.linear(square[:8], square), square.new_empty(8))
        torch.zeros_like(tokens).index_copy_(0, tokens, tokens.index_select(0, tokens))
