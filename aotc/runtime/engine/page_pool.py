"""Hands out the pages in which layers keep tokens, and remembers which prefix each one holds."""

from collections import OrderedDict
from collections.abc import Iterable

_EMPTY = b"\1"
_ROOM = 32  # the empty pages that a new sequence would like to grow into


class PagePool:
    """Counts each page's users. Pages count from 1.

    A page that has a name keeps its contents when its last user leaves. It is then `cached`: still
    available, but taken only once no other page is, and the one that has been idle longest goes first.
    """

    def __init__(self, pages: int) -> None:
        self.total = self.available = pages
        self.named: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._is_empty = bytearray(b"\0" + _EMPTY * pages)

    @property
    def cached(self) -> int:
        """How many of the available pages hold a prefix."""
        return len(self._idle)

    def idle_among(self, pages: Iterable[int]) -> int:
        """How many of these named pages have no user, so that to share them leaves fewer available."""
        return sum(page in self._idle for page in pages)

    def take(self, count: int, after: int | None = None) -> list[int]:
        """`count` of the available pages, for a sequence that is new or whose last page is `after`.

        They continue it, or start a run with room to grow, if that evicts nothing: torch's operators read a
        run in place. Low pages come first, as on a CPU a page costs no memory until it is written.
        """
        wanted = _EMPTY * count
        first = self._roomy_run(count) if after is None else after + 1
        if first < 0 or not self._is_empty.startswith(wanted, first):
            first = self._is_empty.find(wanted)
        if first < 0:
            pages = sorted([self._take_one() for _ in range(count)])
        else:
            pages = list(range(first, first + count))
            self._is_empty[first : first + count] = bytes(count)
        self._users.update(dict.fromkeys(pages, 1))
        self.available -= count
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Adds a user to each of these named pages."""
        for page in pages:
            if page in self._idle:
                del self._idle[page]
                self.available -= 1
            self._users[page] = self._users.get(page, 0) + 1

    def give_back(self, pages: Iterable[int]) -> None:
        """Takes a user from each of `pages`."""
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self.available += 1
                if page in self._names:
                    self._idle[page] = None
                else:
                    self._is_empty[page] = True

    def name(self, page: int, name: bytes) -> None:
        """Records what a page in use holds, unless another page holds the same."""
        if name not in self.named:
            self.named[name], self._names[page] = page, name

    def forget(self) -> None:
        """Drops every name, so that no page is shared again."""
        is_empty = self._is_empty.copy()
        for page in self._idle:
            is_empty[page] = True
        # One statement, so that Ctrl-C cannot leave a page both empty and cached.
        self.named, self._names, self._is_empty, self._idle = {}, {}, is_empty, OrderedDict()

    def _roomy_run(self, count: int) -> int:
        """The start of `count` empty pages with room after them, and after any in use before them, or -1."""
        wanted = _EMPTY * (count + _ROOM)
        first = self._is_empty.find(wanted)
        while first - 1 in self._users:
            first = self._is_empty.find(wanted, first + _ROOM)
        return first

    def _take_one(self) -> int:
        page = self._is_empty.find(_EMPTY)
        if page < 0:
            page, _ = self._idle.popitem(last=False)
            del self.named[self._names.pop(page)]
        self._is_empty[page] = False
        return page
