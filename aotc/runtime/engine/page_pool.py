"""Hands out the pages in which layers keep tokens, and remembers which prefix each one holds."""

from collections import OrderedDict
from collections.abc import Iterable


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
        self._empty: list[int] = []
        # On a CPU a page costs no memory until it is written, so those given back are taken first.
        self._touched = 0

    @property
    def cached(self) -> int:
        """How many of the available pages hold a prefix."""
        return len(self._idle)

    def idle_among(self, pages: Iterable[int]) -> int:
        """How many of these named pages have no user, so that to share them leaves fewer available."""
        return sum(page in self._idle for page in pages)

    def take(self, count: int) -> list[int]:
        """`count` of the available pages, in rising order, since a run of them can be read with no gather."""
        pages = sorted([self._take_one() for _ in range(count)])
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
                    self._empty.append(page)

    def name(self, page: int, name: bytes) -> None:
        """Records what a page in use holds, unless another page holds the same."""
        if name not in self.named:
            self.named[name], self._names[page] = page, name

    def forget(self) -> None:
        """Drops every name, so that no page is shared again."""
        # One statement, so that Ctrl-C cannot leave a page in two lists.
        self.named, self._names, self._empty, self._idle = {}, {}, [*self._empty, *self._idle], OrderedDict()

    def _take_one(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.total:
            self._touched += 1
            return self._touched
        page, _ = self._idle.popitem(last=False)
        del self.named[self._names.pop(page)]
        return page
