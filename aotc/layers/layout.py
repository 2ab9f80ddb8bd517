"""Says which rows of a flat batch belong to which sequence, and where their keys and values are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from aotc.layers.memory import KVStore

# The attention cut of one step: q, k, v, sinks and the site's number.
Attend: TypeAlias = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, int], torch.Tensor
]


class Span(NamedTuple):
    """The `length` rows from `row` on, which follow the `cached` tokens of their sequence in the store."""

    row: int
    length: int
    cached: int
    seat: int
    pages: np.ndarray


@dataclass(frozen=True)
class Layout:
    """One step's batch, as an attention backend sees it.

    `positions` has one entry for each row. The first `decodes` spans are past their prompt, and have one
    row each. When a caller of `step` keeps its own KV cache, there are no spans and no store.
    """

    positions: torch.Tensor
    spans: Sequence[Span] = ()
    store: KVStore | None = None
    decodes: int = 0

    def slots(self, span: Span) -> torch.Tensor:
        """Where all of `span`'s sequence so far is kept. The last `span.length` slots are its new rows'."""
        assert self.store is not None
        return self.store.device.upload(self.store.slots(span.pages, np.arange(span.cached + span.length)))


def row_indices(spans: Sequence[Span]) -> np.ndarray:
    """Each row's index within its sequence."""
    shifts = np.repeat([span.cached - span.row for span in spans], [span.length for span in spans])
    return shifts + np.arange(len(shifts))
