"""Scores the tokens of prompts, a chunk at a time, for the requests that ask for that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from aotc.layers.layout import Span
from aotc.runtime.device import Device
from aotc.runtime.engine.prefixes import DecoderState
from aotc.runtime.sampling.logprobs import read_logprobs


class ScoredChunk(NamedTuple):
    """Rows of a step whose logits score a prompt's tokens. The first is the row of `position`."""

    state: DecoderState
    rows: range
    position: int


class PromptScores:
    """Knows which slots hold prompts that have tokens left to score."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._states: dict[int, DecoderState] = {}

    def assign(self, slot: int, state: DecoderState) -> None:
        """Notes the request that takes `slot`."""
        if state.unscored:
            self._states[slot] = state
        else:
            self._states.pop(slot, None)

    def among(self, chunks: Sequence[Span]) -> list[ScoredChunk]:
        """The parts of a step's chunks of prompts that are to be scored."""
        scored = []
        for span in chunks if self._states else ():
            if state := self._states.get(span.slot):
                wanted, end = state.unscored, span.cached + span.length
                first, stop = max(wanted.start, span.cached), min(wanted.stop, end)
                row = span.row + first - span.cached
                if first < stop:
                    scored.append(ScoredChunk(state, range(row, row + stop - first), first))
                if wanted.stop <= end:
                    del self._states[span.slot]
        return scored

    def record(self, logits: torch.Tensor, scored: Sequence[ScoredChunk]) -> Callable[[], None]:
        """Starts to score the chunks from their rows' `logits`. The result writes that to their reports."""
        following = [state.request.prompt[at + 1 : at + 1 + len(rows)] for state, rows, at in scored]
        counts = [state.request.params.prompt_logprobs or 0 for state, rows, _ in scored for _ in rows]
        wait = read_logprobs(self._device, logits, self._device.upload(np.concatenate(following)), counts)

        def write() -> None:
            entries = iter(wait())
            for state, rows, position in scored:
                state.report.prompt_logprobs[position : position + len(rows)] = [next(entries) for _ in rows]

        return write
