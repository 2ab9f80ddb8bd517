"""Keeps a CPU model's weights on huge pages, where Linux offers them."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch

_PAGE = 2 << 20
_CHUNK = 64 << 20
_SMALLEST = 256 << 10
_ALIGNMENT = 64


class HugePages:
    """Memory for tensors that live and die together. It is returned when the last of them is dropped.

    A decode step reads every weight once, so with small pages it spends much of its time on address misses.
    """

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._offset = 0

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
        if self._chunk is None or self._offset + size > len(self._chunk):
            length = -(-max(size, _CHUNK) // _PAGE) * _PAGE
            self._chunk, self._offset = mmap.mmap(-1, length, mmap.MAP_PRIVATE), 0
            with contextlib.suppress(AttributeError, OSError):
                self._chunk.madvise(mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(self._chunk, dtype=torch.uint8, count=size, offset=self._offset)
        self._offset += -(-size // _ALIGNMENT) * _ALIGNMENT
        return memory.view(dtype).view(shape)
