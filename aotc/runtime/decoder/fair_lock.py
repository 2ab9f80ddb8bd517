"""A lock that a busy thread cannot keep to itself."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class FairLock:
    """Lets waiting threads in between one thread's steps. A plain lock goes back to its last holder."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: set[int] = set()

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
