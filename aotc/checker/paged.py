"""Lays out the step, and makes the store, on which a kernel that reads pages is checked."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch

from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.layers.layout import Span
from aotc.layers.memory import Footprint, LayerStore, Memory, pages_for
from aotc.runtime.device import open_device

# For each sequence of a step: the tokens that it has in the store, and the new ones.
PagedStep: TypeAlias = Sequence[tuple[int, int]]


def scattered_spans(step: PagedStep) -> list[Span]:
    """The spans of `step`, whose pages lie among each other's."""
    counts = [pages_for(cached + new, PAGE_SIZE) for cached, new in step]
    pages = np.split(np.random.default_rng(0).permutation(sum(counts)) + 1, np.cumsum(counts)[:-1])
    spans: list[Span] = []
    for slot, ((cached, new), held) in enumerate(zip(step, pages, strict=True), 1):
        spans.append(Span(sum(span.length for span in spans), new, cached, slot, np.sort(held)))
    return spans


def filled_store(footprint: Footprint, spans: Sequence[Span], earlier: Sequence[torch.Tensor]) -> LayerStore:
    """A store whose tensors hold `earlier` for the cached tokens of `spans`, and NaN everywhere else."""
    counts = [len(span.pages) for span in spans]
    memory = Memory(
        {"site": [footprint]},
        open_device(earlier[0].device),
        pages=sum(counts),
        page_size=PAGE_SIZE,
        slots=len(spans),
        max_length=max(counts) * PAGE_SIZE,
    )
    for span in spans:
        memory.assign(span.slot, span.pages)
    store = memory.stores["site"]
    filled = np.concatenate([store.token_slots(span.pages, np.arange(span.cached)) for span in spans])
    for kept, values in zip(store.layers[0], earlier, strict=True):
        kept.fill_(torch.nan)[torch.from_numpy(filled)] = values
    return store
