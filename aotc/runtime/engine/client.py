"""Drives an engine for `generate` and `stream`, from any number of threads and on any number of ranks."""

import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

import torch

from aotc.errors import Error
from aotc.runtime.closing import closed_error
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.request import FinishReason, Inputs, Report, Request, Update
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.locks import FairLock

if TYPE_CHECKING:
    from aotc.runtime.group import Group


@dataclass(eq=False, slots=True)
class Reply:
    """The updates of one request so far. It is `abandoned` once its caller has stopped waiting."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Error | None = None
    abandoned: bool = False
    report: Report = field(default_factory=Report)
    id: int = -1  # until an engine has the request

    def raise_error(self) -> None:
        """Raises the request's error, if it has one."""
        if self.error is not None:
            raise type(self.error)(self.error.message, self.error.hint)


class Client(Generic[Inputs]):
    """Has no thread of its own: whoever waits for a token takes `lock` and runs the next step, for everyone.

    So a stream that nobody reads is carried to its end by other calls, and cannot keep its memory from them.
    """

    def __init__(
        self, engine: Engine[Inputs], lock: FairLock, device: torch.device, group: "Group | None" = None
    ) -> None:
        self._engine: Engine[Inputs] | None = engine
        self.lock, self._device, self._group = lock, device, group
        self._max_length_reason = engine.max_length_reason
        self._unfinished: dict[int, Reply] = {}
        self._undelivered: deque[Update] = deque()
        self._any_abandoned = False

    def complete(self, requests: Sequence[Request[Inputs]]) -> list[Reply]:
        """Runs each request to its end."""
        replies = [Reply() for _ in requests]
        try:
            self.lock.run(lambda: self._add(requests, replies))
            for reply in replies:
                self._wait(reply, math.inf)
        finally:
            self.abandon(replies)
        self.warn_if_cut_short(replies, stacklevel=4)
        return replies

    def follow(self, request: Request[Inputs], reply: Reply) -> Iterator[int]:
        """Yields the new tokens of `request`, and runs it only as far as they are read."""
        read = 0
        try:
            self.lock.run(lambda: self._add([request], [reply]))
            while self._wait(reply, read + 1):
                yield reply.tokens[read]
                read += 1
        finally:
            self.abandon([reply])
        self.warn_if_cut_short([reply], stacklevel=4)

    def turn(self, added: Sequence[tuple[Request[Inputs], Reply]], aborted: Sequence[Reply]) -> None:
        """Adds and aborts requests, and runs a step. The caller sees that ranks take the same turns."""

        def work() -> None:
            engine = self._open_engine()
            for request, reply in added:
                self._enter(engine, request, reply)
            for reply in aborted:
                reply.abandoned = True
                if reply.id in self._unfinished:
                    engine.abort(reply.id)
                    del self._unfinished[reply.id]
            self._step()

        self.lock.run(work)

    def close(self) -> None:
        """Lets go of the engine. Open streams raise when they next need a step."""
        self._engine = None

    def _open_engine(self) -> Engine[Inputs]:
        if self._engine is None:
            raise closed_error()
        return self._engine

    def _add(self, requests: Sequence[Request[Inputs]], replies: Sequence[Reply]) -> None:
        engine = self._open_engine()
        if self._group is not None:
            self._abort_abandoned(engine)
        for request, reply in zip(requests, replies, strict=True):
            self._enter(engine, request, reply)

    def _enter(self, engine: Engine[Inputs], request: Request[Inputs], reply: Reply) -> None:
        reply.id = engine.add(request, reply.report)
        self._unfinished[reply.id] = reply

    def _wait(self, reply: Reply, count: float) -> bool:
        """Runs steps until `reply` has `count` tokens or is finished, and says whether it has that many."""

        def pending() -> bool:
            return reply.finish_reason is None and len(reply.tokens) < count

        def step() -> None:
            # Another thread's step may have done it while this one waited for the lock.
            if pending():
                self._step()

        # A stream may be read under an autocast that was off when it was made.
        refuse_autocast(self._device)
        while pending():
            self.lock.run(step)
        if len(reply.tokens) >= count:
            return True
        reply.raise_error()
        return False

    def _step(self) -> None:
        engine, updates = self._open_engine(), self._undelivered
        # Ranks may collect a dropped stream at different times, so they abort only when they add a request.
        if self._any_abandoned and self._group is None:
            self._abort_abandoned(engine)
        updates += engine.step()
        while updates:
            update = updates[0]
            reply = self._unfinished.get(update.id)
            # Python handles Ctrl-C only at calls and loops, so each update is delivered exactly once.
            del updates[0]
            if reply is not None:
                reply.tokens += update.tokens
                if update.finish_reason is not None:
                    # Other threads read these without the lock, and take the reason as the last word.
                    reply.error = update.error
                    reply.finish_reason = update.finish_reason
                    del self._unfinished[update.id]

    def abandon(self, replies: Sequence[Reply]) -> None:
        """Takes no lock and leaves the engine alone, because a dropped stream calls it from a finalizer."""
        for reply in replies:
            if reply.finish_reason is None:
                reply.abandoned = self._any_abandoned = True

    def _abort_abandoned(self, engine: Engine[Inputs]) -> None:
        """Aborts the requests that have been abandoned on every rank."""
        self._any_abandoned = False
        for id, reply in list(self._unfinished.items()):
            if reply.abandoned if self._group is None else self._group.min_int(int(reply.abandoned)):
                engine.abort(id)
                del self._unfinished[id]

    def warn_if_cut_short(self, replies: Sequence[Reply], stacklevel: int) -> None:
        """Warns if an answer ended because the engine holds no longer sequence."""
        for reply in replies:
            if reply.finish_reason is FinishReason.CONTEXT:
                message = f"generation stopped after {len(reply.tokens)} new tokens"
                warnings.warn(f"{message}: {self._max_length_reason}", stacklevel=stacklevel)
                return
