"""Makes a tensor of any size from one block of memory, so that a check needs no memory for the weights."""

import ctypes
import math
import mmap
import os
import tempfile
from collections.abc import Sequence

import torch

# Whole pages in every dtype, and a prime number of them, so that nearby rows of a weight differ.
BLOCK = 251 * mmap.PAGESIZE
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000


def repeated(block: torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """A contiguous tensor that holds the elements of `block` again and again. It is read-only."""
    count = math.prod(shape)
    copies, data = -(-count // len(block)), block.view(torch.uint8)
    if device.type == "cpu":
        # Only whole pages can be mapped side by side.
        run = min(mmap.PAGESIZE // math.gcd(len(data), mmap.PAGESIZE), copies)
        whole = _mapped(data.repeat(run), -(-copies // run))
    else:
        whole = data.to(device).repeat(copies)
    return whole.view(block.dtype)[:count].view(tuple(shape))


def _mapped(data: torch.Tensor, copies: int) -> torch.Tensor:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    whole = torch.frombuffer(mmap.mmap(-1, copies * len(data), flags), dtype=torch.uint8)
    # Python's mmap cannot be told where to put a mapping.
    place = ctypes.CDLL(None, use_errno=True).mmap
    place.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    place.restype = ctypes.c_void_p
    with tempfile.TemporaryFile() as file:
        file.write(data.numpy().data)
        file.flush()
        for start in range(whole.data_ptr(), whole.data_ptr() + len(whole), len(data)):
            if (
                place(start, len(data), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0)
                != start
            ):
                raise MemoryError(os.strerror(ctypes.get_errno()))
    return whole
