"""Runs the calls of a model that has no engine, on one thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aotc.runtime.locks import end_openmp_threads
from aotc.server.endpoints import check_queue
from aotc.server.metrics import Metrics
from aotc.server.visits import Visit

T = TypeVar("T")


class Worker:
    """Requests take turns, a call at a time. A long one holds nobody up, and ends if its client leaves."""

    def __init__(self, max_queue: int, metrics: Metrics) -> None:
        self._max_queue = max_queue
        self._open: set[Visit] = set()
        self._thread = ThreadPoolExecutor(1, "aotc-model")
        # OpenMP's threads wait less eagerly, and so work more slowly, while a second pool of them exists.
        end_openmp_threads()
        metrics.queue.set_function(self._open.__len__)

    def admit(self, visit: Visit) -> None:
        """Gives a request a place in the queue, until it ends."""
        check_queue(len(self._open), 1, self._max_queue)
        self._open.add(visit)
        visit.cleanup.callback(self._open.discard, visit)

    async def run(self, work: Callable[[], T]) -> T:
        """The result of `work`, in its turn."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def close(self) -> None:
        """Waits for the call in progress, and starts no more."""
        self._thread.shutdown(cancel_futures=True)
