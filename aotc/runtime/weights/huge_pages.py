"""Moves a CPU model's weights to huge pages, where Linux offers them."""

import contextlib
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from aotc.platform import host

_PAGE = 2 << 20
_CHUNK = 64 << 20
_ALIGNMENT = 64
_SHARES = 32
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class HugePages:
    """Replaces the `movable` entries of `weights` by copies, a share at a time.

    A decode step reads every weight once, so with small pages it spends much of its time on address misses.
    Copying them all at load would delay the first token. Small ones move too, since any one of them would
    keep the whole checkpoint mapped. `check` raises if the weights are no longer fit to be read.
    """

    def __init__(
        self,
        weights: dict[str, torch.Tensor],
        movable: Iterable[str],
        check: Callable[[], None] | None = None,
    ) -> None:
        self._weights, self._check = weights, check
        # Tied weights are one tensor under several names.
        names_of: dict[torch.Tensor, list[str]] = {}
        for name in movable:
            if weights[name].numel():
                names_of.setdefault(weights[name], []).append(name)
        self._waiting = list(names_of.values())
        self._left = sum(map(_aligned_bytes, names_of))
        if self._waiting and self._left > _spare_bytes():
            self._waiting = []
        self._share = self._left // _SHARES
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def move(self, everything: bool = False) -> None:
        """Moves the next share. Nothing may be running on the weights meanwhile."""
        if self._waiting and self._check:
            self._check()
        until = 0 if everything else self._left - self._share
        while self._waiting and self._left >= until:
            names = self._waiting.pop()
            # An adapter is written in place, which a tensor made in inference mode would refuse.
            with torch.inference_mode(False), torch.no_grad():
                self._weights.update(dict.fromkeys(names, self._copy(self._weights[names[0]])))

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        needed = _aligned_bytes(tensor)
        if needed > len(self._free):
            size = -(-max(needed, min(self._left, _CHUNK)) // _PAGE) * _PAGE
            chunk = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        memory, self._free = self._free[: tensor.nbytes], self._free[needed:]
        self._left -= needed
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _aligned_bytes(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _spare_bytes() -> int:
    """Half of the memory that is left. The kernel can evict a mapped file, and it cannot evict a copy."""
    try:
        return 0 if "[never]" in _SETTING.read_text() else host.available_memory() // 2
    except OSError:
        return 0
