"""Holds what layers remember: pages with a row for each token, and a state for each sequence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch

from aotc.ops.dispatch import find_dtype

# No sequence gets slot 0 or page 0, and a new table is all zeros, so padding rows write where none reads.
SPARE = 0


class Uploader(Protocol):
    """What layers need of the runtime's device: copies to it that do not wait."""

    def upload(self, array: np.ndarray) -> torch.Tensor:
        """`array` on the device."""

    def write(self, target: torch.Tensor, array: np.ndarray) -> None:
        """Copies `array` into `target`."""

    # Last, because within the class this name hides the module.
    torch: torch.device


class Kept(NamedTuple):
    """The shape and dtype of a tensor that is kept for one token or for one sequence."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * find_dtype(self.dtype).itemsize


class Reach(NamedTuple):
    """How far back a cut reads: the last `window` tokens, and none before its `chunk`. Zero is no limit."""

    window: int = 0
    chunk: int = 0

    def first(self, index: int) -> int:
        """The earliest token that the one at `index` reads."""
        first = max(index + 1 - self.window, 0) if self.window else 0
        return max(first, index // self.chunk * self.chunk) if self.chunk else first

    def pages(self, length: int, page_size: int, rows: int = 1) -> int:
        """The most pages that `rows` tokens in a row read, within a sequence of this length."""
        seen = min(self.window or length, self.chunk or length) + rows - 1
        return min(pages_for(seen - 1, page_size) + 1, pages_for(length, page_size))


WHOLE = Reach()


@dataclass(frozen=True)
class Footprint:
    """What one cut keeps: tensors for each token, which lie in pages, and a state for each sequence.

    A page that lies wholly out of `reach` may be given to another sequence. A cut that `shares` has no
    tensors for each token but those of the earlier cut with that number, whose reach must be the same.
    """

    per_token: tuple[Kept, ...] = ()
    per_sequence: Kept | None = None
    reach: Reach = WHOLE
    shares: int | None = None

    @property
    def token_bytes(self) -> int:
        return sum(kept.nbytes for kept in self.per_token) if self.shares is None else 0

    @property
    def sequence_bytes(self) -> int:
        return self.per_sequence.nbytes if self.per_sequence else 0


class PageTable:
    """The pages of the sequence in each slot, by their place in it. Other entries are stale."""

    def __init__(self, device: Uploader, pages: int, slots: int, width: int) -> None:
        self.pages = pages
        self.host = np.zeros((slots + 1, width), dtype=np.int32)
        self.tensor = torch.zeros(slots + 1, width, dtype=torch.int32, device=device.torch)
        self._device = device
        self._changed: list[range] = []

    def set(self, slot: int, first: int, pages: Sequence[int] | np.ndarray) -> None:
        """Records the pages from place `first` on. The device has them after the next `send`."""
        start = slot * self.host.shape[1] + first
        self.host[slot, first : first + len(pages)] = pages
        self._changed.append(range(start, start + len(pages)))

    def send(self) -> None:
        """Brings the device up to date with one copy, however many sequences have grown."""
        if not self._changed:
            return
        changed, self._changed = self._changed, []
        host, tensor = self.host.reshape(-1), self.tensor.view(-1)
        if len(changed) == 1:
            run = slice(changed[0].start, changed[0].stop)
            self._device.write(tensor[run], host[run])
        else:
            at = np.array([index for run in changed for index in run])
            places, pages = self._device.upload(np.stack([at, host[at]]))
            tensor.index_copy_(0, places, pages.int())


@dataclass(frozen=True, eq=False)
class LayerStore:
    """The memory of one kind of layer, by the number of each cut.

    `layers` has the tensors for each token, indexed by token slot, and `table` has the pages of the sequence
    in each slot. `states` has a state for each slot, or `None` where none is kept. What was never written
    holds anything, NaN included. A cut with a limited reach may have pages of its own, and then its table is
    in `windowed`.
    """

    layers: Sequence[tuple[torch.Tensor, ...]]
    states: Sequence[torch.Tensor | None]
    table: torch.Tensor
    page_size: int
    device: Uploader
    windowed: Mapping[int, PageTable] = field(default_factory=dict)

    def table_of(self, number: int) -> torch.Tensor:
        """The page table of one cut."""
        return self.windowed[number].tensor if number in self.windowed else self.table

    def token_slots(self, pages: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Where the tokens at `indices` of the sequence with these pages are kept."""
        slots: np.ndarray = pages[indices // self.page_size] * self.page_size + indices % self.page_size
        return slots


class Memory:
    """The store of each kind of layer, for `slots` running sequences that share `pages`. Both count from 1.

    Cuts whose reach is in `windowed` share that many other pages, under a table of their own.
    `scratch` memory serves one step in which every sequence is whole. So it keeps no states, and cuts with
    equal footprints share their tensors.
    """

    def __init__(
        self,
        footprints: Mapping[str, Sequence[Footprint]],
        device: Uploader,
        *,
        pages: int,
        page_size: int,
        slots: int,
        max_length: int,
        windowed: Mapping[Reach, int] | None = None,
        scratch: bool = False,
    ) -> None:
        self.pages, self.page_size, self.slots = pages, page_size, slots
        self._device = device
        width = pages_for(max_length, page_size)
        counts = {WHOLE: pages, **(windowed or {})}
        self.tables = {reach: PageTable(device, count, slots, width) for reach, count in counts.items()}
        self.stores = {kind: self._store(each, scratch) for kind, each in footprints.items()}

    def assign(self, slot: int, pages: np.ndarray) -> None:
        """Records all the pages of the sequence that takes `slot`, where none are `windowed`."""
        self.tables[WHOLE].set(slot, 0, pages)
        self.tables[WHOLE].send()

    def _store(self, footprints: Sequence[Footprint], scratch: bool) -> LayerStore:
        shared = {each: self._pages(each) for each in set(footprints) if scratch and each.shares is None}
        layers: list[tuple[torch.Tensor, ...]] = []
        for each in footprints:
            if each.shares is not None:
                layers.append(layers[each.shares])
            else:
                layers.append(shared[each] if scratch else self._pages(each))
        states = [None if scratch else self._states(each) for each in footprints]
        windowed = {
            number: self.tables[each.reach]
            for number, each in enumerate(footprints)
            if each.reach != WHOLE and each.reach in self.tables
        }
        return LayerStore(layers, states, self.tables[WHOLE].tensor, self.page_size, self._device, windowed)

    def _pages(self, footprint: Footprint) -> tuple[torch.Tensor, ...]:
        pages = self.tables.get(footprint.reach, self.tables[WHOLE]).pages
        return tuple(self._empty((pages + 1) * self.page_size, kept) for kept in footprint.per_token)

    def _states(self, footprint: Footprint) -> torch.Tensor | None:
        if footprint.per_sequence is None:
            return None
        states = self._empty(self.slots + 1, footprint.per_sequence)
        # A prompt never reads what it finds in its slot, but padding rows read the spare one.
        states[SPARE].zero_()
        return states

    def _empty(self, count: int, kept: Kept) -> torch.Tensor:
        return torch.empty(count, *kept.shape, dtype=find_dtype(kept.dtype), device=self._device.torch)


def pages_for(tokens: int, page_size: int) -> int:
    """How many pages hold this many tokens."""
    return -(-tokens // page_size)
