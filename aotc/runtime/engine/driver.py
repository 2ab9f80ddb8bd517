"""Drives an engine from a thread of its own, for any number of readers on one event loop."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, Self, TypeAlias

from aotc.errors import Error
from aotc.runtime.engine.client import Client, Reply
from aotc.runtime.engine.reader import Prepared, Reader
from aotc.runtime.engine.request import FinishReason, Inputs
from aotc.runtime.io.completion import Completion
from aotc.runtime.locks import end_openmp_threads


class Feed(Generic[Inputs]):
    """One request's answer, as an iterator of parts. Each holds all that came since the last was read.

    `first_token_at` and `last_token_at` are the times, by `time.monotonic`, at which the loop saw those.
    """

    def __init__(self, prepared: Prepared[Inputs], number: int, note: object) -> None:
        self.prepared, self.number, self.note = prepared, number, note
        self.reply = Reply()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.aborted = False
        self._reader = Reader(prepared, self.reply)
        self._seen = 0
        self._sleeper: asyncio.Future[None] | None = None
        self._wants_parts = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion:
        while not (self._reader.done or self.aborted):
            if self._reader.has_news():
                return self._reader.read()
            await self._sleep()
        raise StopAsyncIteration

    async def whole(self) -> Completion:
        """The answer in one part, once it is finished."""
        self._wants_parts = False
        while self.reply.finish_reason is None:
            if self.aborted:
                raise Error("the request was aborted before it was finished", "submit it again")
            await self._sleep()
        self.reply.raise_error()
        return self._reader.read()

    def abort(self) -> None:
        """Gives the request up, if it is unfinished. The next step frees it."""
        self.aborted = True

    def notice(self, now: float) -> bool:
        """Wakes the reader if a step has brought what it waits for. Says whether more may come."""
        is_over = self.reply.finish_reason is not None or self.aborted
        count = len(self.reply.tokens)
        has_more = count > self._seen
        if has_more:
            self._seen, self.first_token_at, self.last_token_at = count, self.first_token_at or now, now
        sleeper = self._sleeper
        if sleeper is not None and (is_over or (has_more and self._wants_parts)) and not sleeper.done():
            sleeper.set_result(None)
        return not is_over

    async def _sleep(self) -> None:
        self._sleeper = asyncio.get_running_loop().create_future()
        try:
            await self._sleeper
        finally:
            self._sleeper = None  # It would keep its loop alive.


# Told of the feeds that were added and of those that were aborted, before each step.
Announce: TypeAlias = Callable[[list[Feed[Inputs]], list[Feed[Inputs]]], None]


class Driver(Generic[Inputs]):
    """Runs steps while it has unfinished requests, and wakes the loop once for each. It waits for no reader.

    `announce` runs on its thread, under the client's lock, so that other ranks can take the same turn. If
    that or a step raises, every open feed gets an error, and the loop calls `on_failure`.
    """

    def __init__(
        self,
        client: Client[Inputs],
        announce: Announce[Inputs] | None = None,
        on_failure: Callable[[BaseException], None] | None = None,
    ) -> None:
        self._client, self._announce, self._on_failure = client, announce, on_failure
        # Its thread lasts as long as the driver, and holds on to nothing while it is idle.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="aotc-engine")
        self._numbers = itertools.count()
        self._submitted: deque[Feed[Inputs]] = deque()
        self._open: list[Feed[Inputs]] = []  # only the loop uses this
        self._job_is_due = self._wake_is_due = False

    def __len__(self) -> int:
        return len(self._open)

    def submit(self, prepared: Prepared[Inputs], note: object = None) -> Feed[Inputs]:
        """Queues a request. Only the loop may call it."""
        feed = Feed(prepared, next(self._numbers), note)
        if not self._open:
            # With two pools there are more OpenMP threads than cores, and then they sleep between operators.
            end_openmp_threads()
        self._open.append(feed)
        self._submitted.append(feed)
        # The running job may be about to end. If it takes this request, the next finds nothing to do.
        if not self._job_is_due:
            self._job_is_due = True
            self._thread.submit(self._drive, asyncio.get_running_loop())
        return feed

    def close(self) -> None:
        """Aborts every request, and returns once the thread has taken its last turn."""
        for feed in self._open:
            feed.abort()
        self._thread.shutdown()

    def _drive(self, loop: asyncio.AbstractEventLoop) -> None:
        self._job_is_due = False
        running: list[Feed[Inputs]] = []
        try:
            while running or self._submitted:
                self._client.lock.run(lambda: self._turn(running))
                self._wake(loop)
                if not running:
                    # The memory of the requests that ended is freed by the next step.
                    self._client.lock.run(lambda: self._turn(running))
                    self._wake(loop)
        except BaseException as failure:
            self._client.abandon([feed.reply for feed in running])
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._fail, running, failure)
        end_openmp_threads()

    def _turn(self, running: list[Feed[Inputs]]) -> None:
        aborted = [feed for feed in running if feed.aborted]
        added = []
        while self._submitted:
            added.append(self._submitted.popleft())
        running += added
        if self._announce:
            self._announce(added, aborted)
        self._client.turn([(feed.prepared.request, feed.reply) for feed in added], [f.reply for f in aborted])
        running[:] = [
            feed for feed in running if feed.reply.finish_reason is None and not feed.reply.abandoned
        ]

    def _wake(self, loop: asyncio.AbstractEventLoop) -> None:
        # A loop that has fallen behind is woken once for all the steps that it missed.
        if not self._wake_is_due or loop.is_closed():
            self._wake_is_due = True
            loop.call_soon_threadsafe(self._notify)

    def _notify(self) -> None:
        self._wake_is_due = False
        now = time.monotonic()
        self._open = [feed for feed in self._open if feed.notice(now)]

    def _fail(self, feeds: list[Feed[Inputs]], failure: BaseException) -> None:
        cause = f"the engine failed: {type(failure).__name__}: {failure}"
        for feed in feeds:
            if feed.reply.finish_reason is None:
                feed.reply.error = failure if isinstance(failure, Error) else Error(cause)
                feed.reply.finish_reason = FinishReason.ERROR
        self._notify()
        if self._on_failure:
            self._on_failure(failure)
