"""Keeps a CPU model's weights on huge pages, where Linux offers them."""

import ctypes
import math
import mmap
import threading
from collections.abc import Sequence

import torch

_PAGE = 2 << 20
_CHUNK = 64 << 20
_SMALLEST = 256 << 10
_ALIGNMENT = 64
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25


class HugePages:
    """Memory for tensors that live and die together. It is returned when the last of them is dropped.

    A decode step reads every weight once, so with small pages it spends much of its time on address misses.
    """

    def __init__(self) -> None:
        self._chunks: list[mmap.mmap] = []
        self._used: list[int] = []

    def copy(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A contiguous copy of `tensor`, in this dtype."""
        return self._empty(tensor.shape, dtype).copy_(tensor)

    def join(self, parts: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """The rows of `parts` as one tensor of this dtype, with no copy in between."""
        rows = [len(part) for part in parts]
        joined = self._empty((sum(rows), *parts[0].shape[1:]), dtype)
        for place, part in zip(joined.split(rows), parts, strict=True):
            place.copy_(part)
        return joined

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if not self._chunks or self._used[-1] + size > len(self._chunks[-1]):
            self._chunks.append(mmap.mmap(-1, -(-max(size, _CHUNK) // _PAGE) * _PAGE, mmap.MAP_PRIVATE))
            self._used.append(0)
        memory = torch.frombuffer(self._chunks[-1], dtype=torch.uint8, count=size, offset=self._used[-1])
        self._used[-1] += -(-size // _ALIGNMENT) * _ALIGNMENT
        return memory.view(dtype).view(shape)

    def promote(self) -> None:
        """Has the kernel move what was written to huge pages, while the caller goes on.

        Asking for them at the start would delay the first token: in a virtual machine they are slow to come.
        """
        if self._chunks:
            threading.Thread(target=self._collapse, name="aotc-huge-pages", daemon=True).start()

    def _collapse(self) -> None:
        # Through ctypes, which lets other threads run meanwhile. A kernel that refuses changes nothing.
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        for chunk, used in zip(self._chunks, self._used, strict=True):
            address = ctypes.addressof(ctypes.c_char.from_buffer(chunk))
            for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE):
                madvise(address, used // _PAGE * _PAGE, advice)
