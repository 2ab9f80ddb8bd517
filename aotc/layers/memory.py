"""Holds what layers remember: pages with a row for each token, and a state for each sequence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Footprint:
    """What one cut keeps: tensors for each token, which lie in pages, and a state for each sequence."""

    per_token: tuple[Kept, ...] = ()
    per_sequence: Kept | None = None

    @property
    def token_bytes(self) -> int:
        return sum(kept.nbytes for kept in self.per_token)

    @property
    def sequence_bytes(self) -> int:
        return self.per_sequence.nbytes if self.per_sequence else 0


@dataclass(frozen=True, eq=False)
class LayerStore:
    """The memory of one kind of layer, by the number of each cut.

    `layers` has the tensors for each token, indexed by token slot, and `table` has the pages of the sequence
    in each slot. `states` has a state for each slot, or `None` where none is kept. What was never written
    holds anything, NaN included.
    """

    layers: Sequence[tuple[torch.Tensor, ...]]
    states: Sequence[torch.Tensor | None]
    table: torch.Tensor
    page_size: int
    device: Uploader

    def token_slots(self, pages: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Where the tokens at `indices` of the sequence with these pages are kept."""
        slots: np.ndarray = pages[indices // self.page_size] * self.page_size + indices % self.page_size
        return slots


class Memory:
    """The store of each kind of layer, for `slots` running sequences that share `pages`. Both count from 1.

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
        scratch: bool = False,
    ) -> None:
        self.pages, self.page_size, self.slots = pages, page_size, slots
        self._device = device
        width = pages_for(max_length, page_size)
        self._table = torch.zeros(slots + 1, width, dtype=torch.int32, device=device.torch)
        self.stores = {kind: self._store(each, scratch) for kind, each in footprints.items()}

    def assign(self, slot: int, pages: np.ndarray) -> None:
        """Records the pages of the sequence that takes `slot`."""
        self._device.write(self._table[slot, : len(pages)], pages.astype(np.int32))

    def _store(self, footprints: Sequence[Footprint], scratch: bool) -> LayerStore:
        shared = {each: self._pages(each) for each in set(footprints)} if scratch else {}
        layers = [shared[each] if scratch else self._pages(each) for each in footprints]
        states = [None if scratch else self._states(each) for each in footprints]
        return LayerStore(layers, states, self._table, self.page_size, self._device)

    def _pages(self, footprint: Footprint) -> tuple[torch.Tensor, ...]:
        return tuple(self._empty((self.pages + 1) * self.page_size, kept) for kept in footprint.per_token)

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
