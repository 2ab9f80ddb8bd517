"""Decides what each step runs: one token of every running sequence, then as much of the prompts as fits."""

from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from aotc.layers.layout import Span
from aotc.layers.memory import pages_for
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.page_pool import PagePool
from aotc.runtime.engine.request import RequestState
from aotc.runtime.sampling.sampler import Mode

DecoderState: TypeAlias = RequestState[PromptImages | None]


@dataclass(eq=False, slots=True)
class Running:
    """A request that has a slot and pages. Steps have `computed` some of the `total` tokens that it needs.

    After a restart, `prompt` also holds the output so far, which is computed again.
    """

    state: DecoderState
    slot: int
    pages: np.ndarray
    prompt: np.ndarray
    total: int
    mode: Mode
    computed: int = 0


@dataclass(slots=True)
class Batch:
    """One forward pass.

    The first `decodes` spans continue from the token that their slot chose last, and `chunks` has the tokens
    of the others. `sampling` has those that get a new token, by the index of their spans, and `mode`
    serves them all. `long_spans` are the chunks of prompts that take RoPE's long form.
    """

    spans: list[Span] = field(default_factory=list)
    decodes: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)
    admitted: list[Running] = field(default_factory=list)
    sampling: dict[int, Running] = field(default_factory=dict)
    mode: Mode = Mode.GREEDY
    long_spans: list[Span] = field(default_factory=list)


class Scheduler:
    """First come, first served. A request reserves all its pages on admission, so none is ever preempted.

    Scheduling needs no token's value, so a step can be planned before the one ahead of it has run.
    If the model `recomputes` a sequence at `long_rope_from`, a request stops there and is admitted again.
    """

    def __init__(
        self,
        *,
        pages: int,
        page_size: int,
        slots: int,
        step_tokens: int,
        long_rope_from: int = 0,
        recomputes: bool = False,
    ) -> None:
        self.waiting: deque[DecoderState] = deque()
        self._running: list[Running] = []
        self._pool = PagePool(pages)
        self._page_size = page_size
        self._free_slots = list(range(slots, 0, -1))
        self._step_tokens = step_tokens
        self._long_rope_from, self._recomputes = long_rope_from, recomputes
        self._crossing: list[DecoderState] = []

    def next_batch(self) -> Batch | None:
        """Plans a step and counts it as done. There is none when every request has had its last."""
        self._release()
        if self._crossing:
            self._requeue()
        batch = Batch()
        row = 0
        # Prompts are computed in order, so only the last of these can be partway through its prompt.
        for running in self._running:
            row += self._schedule(running, row, batch)
        while row < self._step_tokens and (admitted := self._admit()):
            batch.admitted.append(admitted)
            row += self._schedule(admitted, row, batch)
        return batch if batch.spans else None

    def _schedule(self, running: Running, row: int, batch: Batch) -> int:
        left = len(running.prompt) - running.computed
        if left > 0:
            length = min(left, self._step_tokens - row)
            if images := running.state.request.inputs:
                length = images.chunk_end(running.computed + length) - running.computed
            batch.chunks.append(running.prompt[running.computed : running.computed + length])
        else:
            length = 1
            batch.decodes += 1
        batch.spans.append(Span(row, length, running.computed, running.slot, running.pages))
        if left > 0 and running.computed < self._long_rope_from < self._first_pass(running):
            batch.long_spans.append(batch.spans[-1])
        running.computed += length
        if length >= left:
            batch.sampling[len(batch.spans) - 1] = running
            if running.mode > batch.mode:
                batch.mode = running.mode
        return length

    def _first_pass(self, running: Running) -> int:
        """How many tokens the eager model would have computed in one pass, along with the first."""
        return len(running.prompt if self._recomputes else running.state.request.prompt)

    def _requeue(self) -> None:
        """Puts each request that stopped at `long_rope_from` first in line, once its last token is known."""
        crossing, self._crossing = self._crossing, []
        for state in reversed(crossing):
            if state.finished or len(state.request.prompt) + len(state.output) > self._long_rope_from:
                self.waiting.appendleft(state)
            else:
                self._crossing.insert(0, state)

    def _release(self) -> None:
        kept = []
        for running in self._running:
            if running.computed == running.total or running.state.finished:
                self._pool.give_back(running.pages)
                self._free_slots.append(running.slot)
                if running.total < _total(running.state):
                    self._crossing.append(running.state)
            else:
                kept.append(running)
        self._running = kept

    def _admit(self) -> Running | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self._free_slots:
            return None
        state = self.waiting[0]
        total = _total(state)
        if self._recomputes and len(state.request.prompt) + len(state.output) <= self._long_rope_from:
            total = min(total, self._long_rope_from)
        count = pages_for(total, self._page_size)
        if count > self._pool.available:
            return None
        self.waiting.popleft()
        # A request has output already if it is starting again after an interrupted step.
        prompt = state.tokens()
        pages = self._pool.take(count)
        self._running.append(Running(state, self._free_slots.pop(), pages, prompt, total, state.mode))
        return self._running[-1]


def _total(state: DecoderState) -> int:
    # The last new token is never an input.
    return len(state.request.prompt) + state.limit - 1
