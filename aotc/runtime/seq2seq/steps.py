"""Runs the decoder of an encoder-decoder a token at a time, keeping its keys and values."""

import threading
from collections.abc import Sequence

import torch

from aotc.ops.history import HISTORY
from aotc.runtime.inference import refuse_autocast
from aotc.runtime.rank import Rank

_FIRST_CAPACITY = 32


class Stepper:
    """The program `decoder`, which threads may share."""

    def __init__(self, rank: Rank) -> None:
        self._thread = threading.local()
        self._executor = rank.executor("decoder", {HISTORY: self._history})

    def step(
        self, tokens: torch.Tensor, encoded: Sequence[torch.Tensor], history: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        """The logits that follow `tokens`. `history` has seen all of them but the last, and is given that."""
        refuse_autocast(tokens.device)
        self._thread.history = history
        try:
            with torch.no_grad():
                return self._executor.run(tokens, *encoded)[0]
        finally:
            del self._thread.history

    def _history(self, new: torch.Tensor, length: int, slot: int) -> torch.Tensor:
        history = self._thread.history
        held = history.get(slot, new[:, :, :0])
        if held.shape[2] < length:
            history[slot] = new.new_empty((*new.shape[:2], max(2 * length, _FIRST_CAPACITY), new.shape[3]))
            history[slot][:, :, : held.shape[2]] = held
        kept = history[slot].narrow(2, 0, length)
        kept.narrow(2, length - 1, 1).copy_(new)
        return kept
