"""The generation loop of every family: it takes requests, has them run, and decides when each is finished."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Protocol, TypeAlias

from aotc.runtime.engine.request import FinishReason, Inputs, Report, Request, RequestState, Update
from aotc.runtime.sampling.scores import no_choice

# Takes a request's next tokens and their score. If that is not finite, the tokens mean nothing.
Accept: TypeAlias = Callable[[RequestState[Inputs], Sequence[int], float], None]


class Batcher(Protocol[Inputs]):
    """How one family schedules requests into batches and runs them. It drops a request that is `finished`."""

    @property
    def max_length(self) -> int | None:
        """The most tokens in a prompt and its output together."""

    @property
    def max_length_reason(self) -> str:
        """What sets that limit, as a clause for a warning."""

    def add(self, state: RequestState[Inputs]) -> None:
        """Queues a request behind the others."""

    def run(self, accept: Accept[Inputs]) -> None:
        """Runs the next batch, if there is one, and passes the tokens that are due to `accept`."""

    def restart(self, states: Iterable[RequestState[Inputs]]) -> None:
        """Forgets all work in progress, and queues these requests to go on from their outputs."""


class Engine(Generic[Inputs]):
    """Generates tokens for any number of requests, each with its own settings.

    One thread at a time may call it. If `step` raises, as it does on Ctrl-C, no request loses a token:
    the next step carries on.
    """

    def __init__(self, batcher: Batcher[Inputs]) -> None:
        self.max_length_reason = batcher.max_length_reason
        self._batcher = batcher
        self._ids = itertools.count()
        self._unfinished: dict[int, RequestState[Inputs]] = {}
        self._updates: list[Update] = []
        self._interrupted = False

    def add(self, request: Request[Inputs], report: Report | None = None) -> int:
        """Queues `request`, and returns the id that its updates will have. Steps fill in its `report`."""
        state = RequestState(next(self._ids), request, self._batcher.max_length, report)
        if state.limit > 0:
            self._unfinished[state.id] = state
            self._batcher.add(state)
        else:
            self._updates.append(Update(state.id, (), state.reason_at_limit, None))
        return state.id

    def abort(self, id: int) -> None:
        """Makes no more tokens for a request, if it is unfinished. The next step frees its memory."""
        if state := self._unfinished.get(id):
            state.finished = True
            del self._unfinished[id]

    def step(self) -> list[Update]:
        """Runs one batch, and returns the tokens that have become known, in order.

        A request may have no update, or two: a GPU's tokens are read one step after they are launched.
        """
        if self._interrupted:
            for state in self._unfinished.values():
                state.rewatch()
            self._batcher.restart(self._unfinished.values())
        self._interrupted = True
        self._batcher.run(self._accept)
        self._interrupted = False
        updates, self._updates = self._updates, []
        return updates

    def _accept(self, state: RequestState[Inputs], tokens: Sequence[int], score: float) -> None:
        # A batch may have been launched before the request ended.
        if state.finished:
            return
        if math.isfinite(score):
            reason = state.finish_reason(len(state.output) + len(tokens), tokens[-1])
            update = Update(state.id, tokens, reason, None)
        else:
            update = Update(state.id, (), FinishReason.ERROR, no_choice(score))
        if state.is_watched:
            update = state.watch(update)
        # Python handles Ctrl-C only at calls and loops, so all of this happens or none of it.
        if update.finish_reason is not None:
            state.finished = True
            del self._unfinished[state.id]
        self._updates += (update,)
        state.output.extend(update.tokens)
