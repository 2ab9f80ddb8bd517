"""Counts how a model's calls were served."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from aotc.errors import FallbackWarning
from aotc.runtime.locks import new_lock

_MOST_REASONS = 64


class Stats:
    """The counters of one loaded or attached model."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self._counts = Counter({"graph_captures": 0, "graph_replays": 0})
        self._calls: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()
        self._warned: set[str] = set()

    def count(self, name: str) -> None:
        """Adds 1 to the counter called `name`."""
        with self._lock:
            self._counts[name] += 1

    def served(self, size: str) -> None:
        """Counts a call that the code for this batch size, or the `dynamic` code, served."""
        with self._lock:
            self._calls[size] += 1

    def fell_back(self, reason: str) -> None:
        """Counts a fallback to eager, and warns the first time for each reason."""
        with self._lock:
            # A reason may quote a size, and there is no end to those.
            if reason not in self._fallbacks and len(self._fallbacks) >= _MOST_REASONS:
                reason = "other reasons, past those listed"
            self._fallbacks[reason] += 1
        self.warn_once(reason)

    def warn_once(self, reason: str) -> None:
        """Warns that calls run eagerly for this reason, unless it has been said."""
        with self._lock:
            first = reason not in self._warned
            self._warned.add(reason)
        if first:
            warnings.warn(f"aotc is running eagerly: {reason}", FallbackWarning, stacklevel=4)

    def snapshot(self) -> dict[str, int | dict[str, int]]:
        """Every counter, as plain data."""
        with self._lock:
            return {"calls": dict(self._calls), **self._counts, "fallbacks": dict(self._fallbacks)}


def total(several: Iterable[Stats]) -> dict[str, Any]:
    """The sum of their snapshots."""
    found: dict[str, Any] = {}
    for name, count in [item for each in several for item in each.snapshot().items()]:
        if isinstance(count, dict):
            found[name] = dict(Counter(found.get(name)) + Counter(count))
        else:
            found[name] = found.get(name, 0) + count
    return found
