"""Keeps what a step sampled on the device, for the next step and for the host."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch

from aotc.runtime.device import Device


class Sampled(NamedTuple):
    """Each slot's latest token, and the best score in each row of the step, which is NaN if any is."""

    tokens: list[int]
    best: list[float]


class SampledBuffer:
    """Tokens and best scores share one buffer, so checking the scores costs a step no kernel and no copy."""

    def __init__(self, device: Device, slots: int, rows: int) -> None:
        self._device = device
        self._buffer = torch.zeros(slots + 1 + rows, dtype=torch.int64, device=device.torch)
        self.tokens = self._buffer[: slots + 1]
        self._dtype = torch.float32

    def best(self, logits: torch.Tensor) -> torch.Tensor:
        """Where the greatest of each row of `logits` goes. Every step's logits have the same dtype."""
        self._dtype = logits.dtype
        return self._buffer[len(self.tokens) :].view(logits.dtype)[: len(logits)]

    def read(self, rows: int) -> Callable[[], Sampled]:
        """Starts to read what a step of `rows` sequences sampled. The result waits for it."""
        slots, dtype = len(self.tokens), self._dtype
        wait = self._device.read(self._buffer[: slots + rows])

        def finish() -> Sampled:
            values = wait()
            # Not `torch.tensor`, which takes several times as long, just when a token is awaited.
            best = torch.frombuffer(array("q", values[slots:]), dtype=dtype, count=rows)
            return Sampled(values[:slots], best.tolist())

        return finish
