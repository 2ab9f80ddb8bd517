"""Hands out the pages in which layers keep each sequence's tokens."""

import numpy as np

from aotc.layers.memory import SPARE


class PagePool:
    """Knows which pages are free."""

    def __init__(self, pages: int) -> None:
        self._free = np.ones(pages + 1, dtype=bool)
        self._free[SPARE] = False
        self.available = pages

    def take(self, count: int) -> np.ndarray:
        """`count` pages in rising order: the lowest run if there is one, which can be read with no gather."""
        free = np.flatnonzero(self._free)
        is_run = free[count - 1 :] - free[: len(free) - count + 1] == count - 1
        first = is_run.argmax()
        pages = free[first : first + count].copy()
        self._free[pages] = False
        self.available -= count
        return pages

    def give_back(self, pages: np.ndarray) -> None:
        """Makes `pages` free again."""
        self._free[pages] = True
        self.available += len(pages)
