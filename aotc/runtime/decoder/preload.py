"""Has CUDA load cuBLAS and the kernels of a first step while the weights are read."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from aotc.runtime.decoder.sampling import greatest


@contextmanager
def preloading(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """CUDA loads each library and kernel at its first call, so another thread makes those calls meanwhile."""
    if device.type != "cuda":
        yield
        return
    with ThreadPoolExecutor(1) as thread:
        called = thread.submit(_call_once, device, dtype)
        yield
        called.result()


@cache
def _call_once(device: torch.device, dtype: torch.dtype) -> None:
    with torch.cuda.device(device):
        square = torch.zeros(256, 256, dtype=dtype, device=device)
        tokens = greatest(torch.nn.functional.linear(square[:8], square))
        torch.zeros_like(tokens).index_copy_(0, tokens, tokens.index_select(0, tokens))
