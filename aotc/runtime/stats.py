"""Counts how a model's calls were served."""

import threading
import warnings
from collections import Counter
from typing import Any


class FallbackWarning(UserWarning):
    """A call, or a part of one, did not run compiled code."""


class Stats:
    """The counters of one loaded or attached model."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = Counter({"graph_captures": 0, "graph_replays": 0})
        self._calls: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()

    def count(self, name: str, n: int = 1) -> None:
        """Adds `n` to the counter called `name`."""
        with self._lock:
            self._counts[name] += n

    def served(self, size: str) -> None:
        """Counts a call that the code for this batch size, or the `dynamic` code, served."""
        with self._lock:
            self._calls[size] += 1

    def fell_back(self, reason: str) -> None:
        """Counts a fallback to eager, and warns the first time for each reason."""
        with self._lock:
            self._fallbacks[reason] += 1
            first = self._fallbacks[reason] == 1
        if first:
            warnings.warn(f"aotc is running eagerly: {reason}", FallbackWarning, stacklevel=3)

    def snapshot(self) -> dict[str, Any]:
        """Every counter, as plain data."""
        with self._lock:
            return {"calls": dict(self._calls), **self._counts, "fallbacks": dict(self._fallbacks)}
