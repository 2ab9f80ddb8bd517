"""Gives each running sequence the pages that its next tokens read and write, in every page table."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aotc.layers.memory import WHOLE, PageTable, Reach, pages_for
from aotc.runtime.engine.page_pool import PagePool

_HEADROOM = 100  # a newcomer leaves one page in this many, or it would often be preempted at once


class _Group(NamedTuple):
    """The layers that read equally far back, which share a table and a pool."""

    reach: Reach
    table: PageTable
    pool: PagePool


@dataclass(slots=True)
class Holding:
    """The places in a sequence for which it `held` pages, in each group. The first `named` have names."""

    slot: int
    held: list[range]
    named: int


class PageKeeper:
    """A sequence holds pages from the first that its next token reads, up to the last that it has reached.

    Layers that read everything also get the pages of its whole prompt at once.
    """

    def __init__(self, tables: Mapping[Reach, PageTable], page_size: int) -> None:
        self.page_size = page_size
        self._groups = [_Group(reach, t, PagePool(t.pages)) for reach, t in tables.items() if t.pages]
        self.pools = [group.pool for group in self._groups]

    def cached_pages(self, names: Sequence[bytes], can_start_at: Callable[[int], bool]) -> int:
        """How many of these pages a sequence can skip. All that its next token reads must be there."""
        for reach, _, pool in self._groups:
            if reach == WHOLE:
                names = list(itertools.takewhile(pool.named.__contains__, names))
        # For each count of pages, how many in a row end there.
        runs = [
            (
                reach,
                list(itertools.accumulate((name in pool.named for name in names), _longer_run, initial=0)),
            )
            for reach, _, pool in self._groups
        ]
        for count in range(len(names), 0, -1):
            start = count * self.page_size
            found = all(run[count] >= count - self._first_page(reach, start) for reach, run in runs)
            if found and can_start_at(start):
                return count
        return 0

    def admit(self, slot: int, cached: Sequence[bytes], length: int, alone: bool) -> Holding | None:
        """Starts a prompt of `length` tokens after the pages named `cached`, if there is room for it."""
        plans = []
        for reach, _, pool in self._groups:
            first = self._first_page(reach, len(cached) * self.page_size)
            stop = min(first + reach.pages(length, self.page_size), pages_for(length, self.page_size))
            shared = [pool.named[name] for name in cached[first:]]
            headroom = 0 if alone else pool.total // _HEADROOM
            if stop - len(cached) + pool.idle_among(shared) + headroom > pool.available:
                return None
            plans.append((range(first, stop), shared))
        for (_, table, pool), (places, shared) in zip(self._groups, plans, strict=True):
            pool.share(shared)
            taken = pool.take(len(places) - len(shared), after=shared[-1] if shared else None)
            table.set(slot, places.start, shared + taken)
        return Holding(slot, [places for places, _ in plans], len(cached))

    def room(self, holding: Holding) -> int:
        """The length to which the sequence could grow now."""
        pairs = zip(holding.held, self.pools, strict=True)
        return min(
            ((held.stop + pool.available) * self.page_size for held, pool in pairs), default=sys.maxsize
        )

    def grow(self, holding: Holding, length: int) -> None:
        """Takes the pages that it lacks for `length` tokens, for which there must be room."""
        stop = pages_for(length, self.page_size)
        for number, (_, table, pool) in enumerate(self._groups):
            held = holding.held[number]
            if held.stop < stop:
                last = table.host.item(holding.slot, held.stop - 1)
                table.set(holding.slot, held.stop, pool.take(stop - held.stop, after=last))
                holding.held[number] = range(held.start, stop)

    def name(self, holding: Holding, names: Sequence[bytes]) -> None:
        """Names the pages that follow those already named, so that other sequences may share them."""
        for place, name in enumerate(names, holding.named):
            for (_, table, pool), held in zip(self._groups, holding.held, strict=True):
                if place in held:
                    pool.name(table.host.item(holding.slot, place), name)
        holding.named += len(names)

    def trim(self, holding: Holding, index: int) -> None:
        """Gives back the pages that no token from `index` on will read."""
        for number, (reach, table, pool) in enumerate(self._groups):
            held, first = holding.held[number], self._first_page(reach, index)
            if held.start < first:
                pool.give_back(table.host[holding.slot, held.start : first].tolist())
                holding.held[number] = range(first, held.stop)

    def release(self, holding: Holding) -> None:
        """Gives back every page, the last first, because the start of a prefix is worth keeping longest."""
        for (_, table, pool), held in zip(self._groups, holding.held, strict=True):
            pool.give_back(reversed(table.host[holding.slot, held.start : held.stop].tolist()))

    def _first_page(self, reach: Reach, index: int) -> int:
        return reach.first(index) // self.page_size


def _longer_run(run: int, found: bool) -> int:
    return run + 1 if found else 0
