"""Keeps what a step chose on the device, for the next step and for the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from aotc.runtime.device import Device


class Chosen(NamedTuple):
    """Each seat's latest token, and the greatest score in each row of the step, which any NaN is."""

    tokens: list[int]
    best: list[float]


class Choices:
    """Tokens and best scores share one buffer, so checking the scores costs a step no kernel and no copy."""

    def __init__(self, device: Device, seats: int, rows: int) -> None:
        self._device = device
        self._buffer = torch.zeros(seats + 1 + rows, dtype=torch.int64, device=device.torch)
        self.tokens = self._buffer[: seats + 1]
        self._dtype = torch.float32

    def best(self, logits: torch.Tensor) -> torch.Tensor:
        """Where the greatest of each row of `logits` goes. Every step's logits have the same dtype."""
        self._dtype = logits.dtype
        return self._buffer[len(self.tokens) :].view(logits.dtype)[: len(logits)]

    def read(self, rows: int) -> Callable[[], Chosen]:
        """Starts to read what a step of `rows` sequences chose. The result waits for it."""
        seats, dtype = len(self.tokens), self._dtype
        wait = self._device.read(self._buffer[: seats + rows])

        def finish() -> Chosen:
            values = wait()
            best = torch.tensor(values[seats:], device="cpu").view(dtype)
            return Chosen(values[:seats], best.tolist())

        return finish
