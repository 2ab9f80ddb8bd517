"""Says which rows of a flat batch belong to which sequence, and where each sequence's memory is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from aotc.layers.memory import LayerStore

TILE_ROWS = 64  # the most rows in a tile; kernels are compiled for it, so it is part of their convention


class Span(NamedTuple):
    """The `length` rows from `row` on, which follow the `cached` tokens of the sequence in `slot`.

    `pages` is indexed by a token's page within the sequence. It may go on with entries that mean nothing.
    """

    row: int
    length: int
    cached: int
    slot: int
    pages: np.ndarray


class Tile(NamedTuple):
    """A part of a span, as a prefill kernel takes it."""

    row: int
    length: int
    cached: int
    slot: int


class TwoWayRun(NamedTuple):
    """The tokens of a sequence from `start` up to `stop`, which attend to each other in both directions.

    If `windowed_only`, they do so only in the layers that have a sliding window.
    """

    start: int
    stop: int
    windowed_only: bool


# Each run of one step, after the span that holds all of it.
TwoWayRuns: TypeAlias = Sequence[tuple[Span, TwoWayRun]]


@dataclass(frozen=True)
class Layout:
    """One step's batch, as one kind of layer sees it.

    `positions` has one entry for each row. The first spans are past their prompt and have one row each, and
    `decode_slots` holds their slots on the device. When a caller of `step` keeps its own KV cache, there are
    no spans and no store.
    """

    positions: torch.Tensor
    spans: Sequence[Span] = ()
    store: LayerStore | None = None
    decode_slots: torch.Tensor | None = None
    two_way: TwoWayRuns = ()

    @property
    def decodes(self) -> int:
        """How many spans are past their prompt."""
        return 0 if self.decode_slots is None else len(self.decode_slots)

    def span_for(self, number: int, span: Span) -> Span:
        """`span` with the pages of one cut, which has others if its reach is limited."""
        table = self.store.windowed.get(number) if self.store else None
        return span if table is None else span._replace(pages=table.host[span.slot])

    def slots(self, span: Span) -> torch.Tensor:
        """The token slots of all of `span`'s sequence so far. The last `span.length` are its new rows'."""
        assert self.store is not None
        indices = np.arange(span.cached + span.length)
        return self.store.device.upload(self.store.token_slots(span.pages, indices))


def row_indices(spans: Sequence[Span]) -> np.ndarray:
    """Each row's index within its sequence."""
    shifts = np.array([span.cached - span.row for span in spans]).repeat([span.length for span in spans])
    indices: np.ndarray = shifts + np.arange(len(shifts))
    return indices


def prefill_tiles(spans: Sequence[Span]) -> list[Tile]:
    """`spans` in parts of at most `TILE_ROWS` rows."""
    tiles = [
        Tile(span.row + start, min(TILE_ROWS, span.length - start), span.cached + start, span.slot)
        for span in spans
        for start in range(0, span.length, TILE_ROWS)
    ]
    # Those with the most context start first, so that none is left running alone at the end.
    return sorted(tiles, key=lambda tile: -tile.cached)
