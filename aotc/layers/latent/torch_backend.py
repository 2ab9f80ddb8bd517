"""Latent attention with torch's operators, which is also the reference for its kernels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from aotc.layers.latent.spec import LatentSpec
from aotc.layers.layout import Layout, Span
from aotc.layers.memory import LayerStore

_MASKED_QUERIES = 256  # bounds the masks and scores of a long prompt
_GATHERED_TOKENS = 1 << 13  # bounds the copy that a batch of sequences is gathered into
_MOST_SCORES = 1 << 24  # in one block of absorbed attention
_EXPANDED_BYTES = 256 << 20  # bounds the keys and values that exist at once


class _Block(NamedTuple):
    """As many queries of each of some sequences. `slots` is `[sequences, tokens]`.

    `lasts` is the last token that each query sees, as `[sequences, queries, 1, 1]`, unless all see every one.
    """

    rows: slice | Tensor
    slots: Tensor
    lasts: Tensor | None


def expand(site: LatentSpec, latents: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values, as `[tokens, heads, size]`, of the heads whose rows `weight` has."""
    by_head = linear(latents[:, : site.rank], weight).unflatten(1, (-1, site.own_dim + site.value_dim))
    shared = latents[:, None, site.rank :].expand(-1, by_head.shape[1], -1)
    return torch.cat([by_head[..., : site.own_dim], shared], 2), by_head[..., site.own_dim :]


def head_groups(site: LatentSpec, tokens: int, q: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The queries and the weight of as many heads at a time as may be expanded for this many tokens."""
    head_bytes = tokens * (site.head_dim + site.value_dim) * q.element_size()
    groups = -(-site.heads // max(_EXPANDED_BYTES // head_bytes, 1))
    heads = -(-site.heads // groups)
    return zip(q.split(heads, 1), weight.split(heads * (site.own_dim + site.value_dim)), strict=True)


def written_slots(store: LayerStore, spans: Sequence[Span]) -> Tensor:
    """Where the rows of `spans` are kept."""
    written = [store.token_slots(s.pages, np.arange(s.cached, s.cached + s.length)) for s in spans]
    return store.device.upload(np.concatenate(written))


class TorchLatent:
    """The cut for one step. What the layout implies is worked out once, for all equal layers."""

    def __init__(self, sites: Sequence[LatentSpec], layout: Layout) -> None:
        assert layout.store is not None
        self._sites, self._layout, self._store = sites, layout, layout.store
        self._written = written_slots(layout.store, layout.spans)
        self._plans: dict[LatentSpec, tuple[list[_Block], list[tuple[Span, Tensor]]]] = {}

    def __call__(self, q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
        site, [kept] = self._sites[number], self._store.layers[number]
        kept.index_copy_(0, self._written, latents)
        weight = weight.to(q.dtype)
        if site not in self._plans:
            self._plans[site] = self._plan(site)
        blocks, prompts = self._plans[site]
        out = q.new_empty(len(q), site.heads, site.value_dim)
        for block in blocks:
            out[block.rows] = _absorbed(site, q[block.rows], kept, weight, block)
        for span, slots in prompts:
            rows = slice(span.row, span.row + span.length)
            out[rows] = _expanded(site, q[rows], kept.index_select(0, slots), weight)
        return out

    def _plan(self, site: LatentSpec) -> tuple[list[_Block], list[tuple[Span, Tensor]]]:
        spans = self._layout.spans
        blocks, prompts = list(_singles([span for span in spans if span.length == 1], self._store)), []
        for span in spans:
            if span.length > 1 and site.is_worth_expanding([span]):
                prompts.append((span, self._layout.slots(span)))
            elif span.length > 1:
                blocks += _prompt_blocks(span, self._layout.slots(span), site.heads)
        return blocks, prompts


def _singles(spans: list[Span], store: LayerStore) -> Iterator[_Block]:
    """Blocks for spans of one row, each of sequences that are about as long."""
    waiting, upload = sorted(spans, key=lambda span: -span.cached), store.device.upload
    while waiting:
        longest = waiting[0].cached + 1
        count = max(_GATHERED_TOKENS // longest, 1)
        batch, waiting = waiting[:count], waiting[count:]
        # A short sequence is padded with its own last token: a NaN from an unused slot would pass the mask.
        slots = [store.token_slots(s.pages, np.arange(longest).clip(max=s.cached)) for s in batch]
        if len(batch) == 1:
            yield _Block(slice(batch[0].row, batch[0].row + 1), upload(np.stack(slots)), None)
        else:
            lasts = upload(np.array([span.cached for span in batch])).view(-1, 1, 1, 1)
            yield _Block(upload(np.array([span.row for span in batch])), upload(np.stack(slots)), lasts)


def _prompt_blocks(span: Span, slots: Tensor, heads: int) -> Iterator[_Block]:
    queries = max(_MOST_SCORES // (heads * len(slots)), 1)
    for start in range(0, span.length, queries):
        stop = min(start + queries, span.length)
        lasts = torch.arange(span.cached + start, span.cached + stop, device=slots.device).view(1, -1, 1, 1)
        yield _Block(slice(span.row + start, span.row + stop), slots[None, : span.cached + stop], lasts)


def _absorbed(site: LatentSpec, q: Tensor, kept: Tensor, weight: Tensor, block: _Block) -> Tensor:
    for_queries, for_results = site.split_weight(weight)
    sequences, length = block.slots.shape
    own = torch.bmm(q[..., : site.own_dim].transpose(0, 1), for_queries).transpose(0, 1)
    queries = torch.cat([own, q[..., site.own_dim :]], 2).float() * site.scale
    latents = kept.index_select(0, block.slots.flatten()).view(sequences, length, -1).float()
    scores = torch.bmm(queries.reshape(sequences, -1, site.latent_dim), latents.mT)
    if block.lasts is not None:
        unseen = torch.arange(length, device=q.device) > block.lasts
        scores.view(sequences, -1, site.heads, length).masked_fill_(unseen, -torch.inf)
    mixed = torch.bmm(scores.softmax(2), latents[..., : site.rank]).to(q.dtype)
    return torch.bmm(mixed.view(-1, site.heads, site.rank).transpose(0, 1), for_results).transpose(0, 1)


def _expanded(site: LatentSpec, q: Tensor, latents: Tensor, weight: Tensor) -> Tensor:
    """The results of a sequence's last queries, given all of its latents."""
    results = []
    for queries, rows in head_groups(site, len(latents), q, weight):
        # torch's fused kernels need one size for all three.
        size = max(site.head_dim, site.value_dim)
        parts = [pad(x, (0, size - x.shape[2])) for x in (queries, *expand(site, latents, rows))]
        attended = _causal(*[x.transpose(0, 1)[None] for x in parts], scale=site.scale)
        results.append(attended[0, ..., : site.value_dim].transpose(0, 1))
    return torch.cat(results, 1)


def _causal(q: Tensor, k: Tensor, v: Tensor, *, scale: float) -> Tensor:
    if q.shape[2] == k.shape[2]:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
    results, stop = [], k.shape[2] - q.shape[2]
    for queries in q.split(_MASKED_QUERIES, 2):
        start, stop = stop, stop + queries.shape[2]
        mask = torch.ones(stop - start, stop, dtype=torch.bool, device=q.device).tril(start)
        seen = k[:, :, :stop], v[:, :, :stop]
        results.append(scaled_dot_product_attention(queries, *seen, mask, scale=scale))
    return torch.cat(results, 2)
