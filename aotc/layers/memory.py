"""The paged store of keys and values, and the pool that hands out its pages."""

from collections.abc import Sequence

import numpy as np
import torch

from aotc.layers.attention.spec import AttentionSpec
from aotc.runtime.device import Device

# No sequence gets seat 0 or page 0, and a new table is all zeros, so padding rows write where none reads.
SPARE = 0


def pages_for(tokens: int, page_size: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // page_size)


def token_bytes(sites: Sequence[AttentionSpec]) -> int:
    """What one token takes in the store, over all layers."""
    return sum(
        site.kv_heads * (site.head_dim + site.value_dim) * getattr(torch, site.dtype).itemsize
        for site in sites
    )


class KVStore:
    """Keys `[slots, kv_heads, head_dim]` and values for each site, and each seat's pages.

    A running sequence has a seat, which is its row in `table`. Seats and pages count from 1. Unused slots
    hold anything, NaN included. In a `scratch` store equal sites share their memory, which is enough when
    every sequence is whole in one step.
    """

    def __init__(
        self,
        sites: Sequence[AttentionSpec],
        device: Device,
        *,
        pages: int,
        page_size: int,
        seats: int,
        max_length: int,
        scratch: bool = False,
    ) -> None:
        def allocate(site: AttentionSpec) -> tuple[torch.Tensor, torch.Tensor]:
            shape = ((pages + 1) * page_size, site.kv_heads)
            options = {"dtype": getattr(torch, site.dtype), "device": device.torch}
            return torch.empty(*shape, site.head_dim, **options), torch.empty(
                *shape, site.value_dim, **options
            )

        shared = {site: allocate(site) for site in set(sites)} if scratch else {}
        self.layers = [shared[site] if scratch else allocate(site) for site in sites]
        self.device = device
        self.pages = pages
        self.page_size = page_size
        self.seats = seats
        width = pages_for(max_length, page_size)
        self.table = torch.zeros(seats + 1, width, dtype=torch.int32, device=device.torch)

    def assign(self, seat: int, pages: np.ndarray) -> None:
        """Records the pages of the sequence that takes `seat`."""
        self.device.write(self.table[seat, : len(pages)], pages.astype(np.int32))

    def slots(self, pages: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Where the tokens at `indices` of the sequence with these pages are kept."""
        return pages[indices // self.page_size] * self.page_size + indices % self.page_size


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
