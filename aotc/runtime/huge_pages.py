"""Moves a CPU model's weights to huge pages, where Linux offers them."""

import contextlib
import mmap
from collections.abc import Iterable
from pathlib import Path

import torch

_PAGE = 2 << 20
_CHUNK = 64 << 20
_SMALLEST = 64 << 10
_ALIGNMENT = 64
_SHARES = 32
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class HugePages:
    """Replaces the `movable` entries of `weights` by copies, a share at a time.

    A decode step reads every weight once, so with small pages it spends much of its time on address misses.
    Copying them all at load would delay the first token.
    """

    def __init__(self, weights: dict[str, torch.Tensor], movable: Iterable[str]) -> None:
        self._weights = weights
        self._waiting = [name for name in movable if weights[name].nbytes >= _SMALLEST] if _offered() else []
        self._left = sum(_room(weights[name]) for name in self._waiting)
        self._share = self._left // _SHARES
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def move(self, everything: bool = False) -> None:
        """Moves the next share. Nothing may be running on the weights meanwhile."""
        until = 0 if everything else self._left - self._share
        while self._waiting and self._left >= until:
            name = self._waiting.pop()
            # An adapter is written in place, which a tensor made in inference mode would refuse.
            with torch.inference_mode(False), torch.no_grad():
                self._weights[name] = self._copy(self._weights[name])

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        room = _room(tensor)
        if room > len(self._free):
            size = -(-max(room, min(self._left, _CHUNK)) // _PAGE) * _PAGE
            chunk = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        memory, self._free, self._left = self._free[: tensor.nbytes], self._free[room:], self._left - room
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _room(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _offered() -> bool:
    try:
        return "[never]" not in _SETTING.read_text()
    except OSError:
        return False
