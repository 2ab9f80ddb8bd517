"""A lock that a busy thread cannot keep to itself."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from aotc.runtime.locks import Depth, hold_across_forks

T = TypeVar("T")


class FairLock:
    """Lets waiting threads in between one thread's steps. A plain lock goes back to its last holder."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()
        self._pid = os.getpid()
        hold_across_forks(self, Depth.MODEL)

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` alone. Ctrl-C cannot leave the lock held, as it could in a context manager of ours."""
        me = threading.get_ident()
        if self._waiting:
            time.sleep(1e-4)
        try:
            self._waiting.add(me)
            with self._lock:
                self._waiting.discard(me)
                return work()
        finally:
            self._waiting.discard(me)

    def acquire(self) -> None:
        """Takes the lock for a fork, in its turn."""
        self.run(self._lock.acquire)

    def release(self) -> None:
        """Gives it back after the fork. The child has none of the threads that were waiting."""
        if os.getpid() != self._pid:
            self._pid = os.getpid()
            self._waiting.clear()
        self._lock.release()
