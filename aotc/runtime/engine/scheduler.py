"""Decides what each step runs: one token of every running sequence, then as much of the prompts as fits."""

from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from aotc.errors import Error
from aotc.runtime.cuts.kv_store import PagePool, pages_for
from aotc.runtime.cuts.layout import Span
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.rules import Rules
from aotc.runtime.sampling.sampler import Mode


@dataclass(eq=False, slots=True)
class Request:
    """One prompt and the tokens made for it so far: at most `limit`, and none after an end token.

    `asked` is more than `limit` if the context cuts the answer short. `error` is why it could not go on.
    """

    prompt: np.ndarray
    asked: int
    limit: int
    params: SamplingParams
    rules: Rules
    key: tuple[int, int]
    images: PromptImages | None = None
    output: "array[int]" = field(default_factory=lambda: array("q"))
    error: Error | None = None
    abandoned: bool = False
    cancelled: bool = False

    @property
    def ended(self) -> bool:
        """Whether the last token is an end token."""
        return bool(self.output) and self.output[-1] in self.params.eos_token_id

    @property
    def finished(self) -> bool:
        return self.cancelled or self.error is not None or len(self.output) >= self.limit or self.ended

    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        return np.concatenate([self.prompt, np.frombuffer(self.output, dtype=np.int64)])


@dataclass(eq=False, slots=True)
class Seated:
    """A running request. Steps have taken `fed` of its `total` tokens; the host has those in `known`."""

    request: Request
    seat: int
    pages: np.ndarray
    known: np.ndarray
    total: int
    mode: Mode
    fed: int = 0


@dataclass(slots=True)
class Batch:
    """One forward pass.

    The first `decodes` spans continue from the token that their seat chose last, and `chunks` has the tokens
    of the others. `takers` are those that get a new token, by the index of their spans.
    """

    spans: list[Span] = field(default_factory=list)
    decodes: int = 0
    chunks: list[np.ndarray] = field(default_factory=list)
    admitted: list[Seated] = field(default_factory=list)
    takers: dict[int, Seated] = field(default_factory=dict)

    @property
    def mode(self) -> Mode:
        return max((seated.mode for seated in self.takers.values()), default=Mode.GREEDY)


class Scheduler:
    """First come, first served. A request reserves all its pages on admission, so none is ever preempted.

    Scheduling needs no token's value, so a step can be planned before the one ahead of it has run.
    """

    def __init__(self, *, pages: int, page_size: int, seats: int, step_tokens: int) -> None:
        self.waiting: deque[Request] = deque()
        self._running: list[Seated] = []
        self._pool = PagePool(pages)
        self._page_size = page_size
        self._free_seats = list(range(seats, 0, -1))
        self._step_tokens = step_tokens

    def next_step(self) -> Batch | None:
        """Plans a step and counts it as done. There is none when every request has had its last."""
        self._release()
        step = Batch()
        row = 0
        # Prompts are fed in order, so only the last of these can be part of the way through its own.
        for seated in self._running:
            row += self._feed(seated, row, step)
        while row < self._step_tokens and (admitted := self._admit()):
            step.admitted.append(admitted)
            row += self._feed(admitted, row, step)
        return step if step.spans else None

    def _feed(self, seated: Seated, row: int, step: Batch) -> int:
        left = len(seated.known) - seated.fed
        if left > 0:
            length = min(left, self._step_tokens - row)
            step.chunks.append(seated.known[seated.fed : seated.fed + length])
        else:
            length = 1
            step.decodes += 1
        step.spans.append(Span(row, length, seated.fed, seated.seat, seated.pages))
        seated.fed += length
        if length >= left:
            step.takers[len(step.spans) - 1] = seated
        return length

    def _release(self) -> None:
        running = []
        for seated in self._running:
            if seated.fed == seated.total or seated.request.finished:
                self._pool.give_back(seated.pages)
                self._free_seats.append(seated.seat)
            else:
                running.append(seated)
        self._running = running

    def _admit(self) -> Seated | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self._free_seats:
            return None
        request = self.waiting[0]
        # The last new token is never fed back.
        total = len(request.prompt) + request.limit - 1
        count = pages_for(total, self._page_size)
        if count > self._pool.available:
            return None
        self.waiting.popleft()
        # A request has output already if it is starting again after an interrupted step.
        known = request.tokens()
        pages = self._pool.take(count)
        mode = Mode.RULED if request.rules else Mode.of(request.params)
        self._running.append(Seated(request, self._free_seats.pop(), pages, known, total, mode))
        return self._running[-1]
