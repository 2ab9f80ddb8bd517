"""Attention over the KV store with torch's operators, for `sdpa` and where a bundle has no kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.layout import Layout, Span, TwoWayRun
from aotc.layers.memory import LayerStore, Reach, pages_for

_MASKED_QUERIES = 256  # bounds the masks and scores of a long prompt
_GATHERED_TOKENS = 1 << 15  # bounds the copy that a batch of sequences is gathered into
_WORTH_A_CALL = 1 << 14  # elements of keys that take the CPU about as long to gather as one more call takes


@dataclass(frozen=True, slots=True)
class Queries:
    """One call of attention: some queries of one sequence, or with `singles` one query each of many.

    Each sequence reads `length` keys. `slots` is the first of a run of token slots, or lists them all.
    """

    rows: slice | torch.Tensor
    slots: int | torch.Tensor
    length: int
    singles: int = 0
    mask: torch.Tensor | None = None
    causal: bool = False


class TorchAttention:
    """The attention cut for one step. What the layout implies is worked out once, for all equal layers."""

    def __init__(self, sites: Sequence[AttentionSpec], layout: Layout) -> None:
        assert layout.store is not None
        self._sites = sites
        self._layout = layout
        self._store = layout.store
        self._plans: dict[tuple[int, int, bool], tuple[torch.Tensor, list[Queries]]] = {}

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
    ) -> torch.Tensor:
        site = self._sites[number]
        kind = (site.window, site.chunk, bool(site.softcap or site.sinks))
        if kind not in self._plans:
            self._plans[kind] = self._work_out(number)
        written, blocks = self._plans[kind]
        keys, values = self._store.layers[number]
        keys.index_copy_(0, written, k)
        values.index_copy_(0, written, v)
        if len(blocks) == 1:
            return attend_block(q, keys, values, sinks, site, blocks[0]).contiguous()
        out = q.new_empty(q.shape[0], site.heads, site.value_dim)
        for block in blocks:
            out[block.rows] = attend_block(q[block.rows], keys, values, sinks, site, block)
        return out

    def _work_out(self, number: int) -> tuple[torch.Tensor, list[Queries]]:
        """The token slots that a cut writes, and its calls of attention."""
        store = self._store
        spans = [self._layout.span_for(number, span) for span in self._layout.spans]
        written = [store.token_slots(s.pages, np.arange(s.cached, s.cached + s.length)) for s in spans]
        return store.device.upload(np.concatenate(written)), list(_plan(spans, self._sites[number], store))


def _first_seen(index: int, site: AttentionSpec) -> int:
    """The earliest token that the one at `index` attends to."""
    return Reach(site.window, site.chunk).first(index)


def _is_run(span: Span, first: int, stop: int, store: LayerStore) -> bool:
    """Whether the tokens from `first` up to `stop` lie side by side."""
    pages = span.pages[first // store.page_size : pages_for(stop, store.page_size)]
    return bool(pages[-1] - pages[0] == len(pages) - 1 and (pages[1:] > pages[:-1]).all())


def _plan(spans: Sequence[Span], site: AttentionSpec, store: LayerStore) -> Iterator[Queries]:
    """Blocks that cover every row. Single rows are batched, unless it is cheaper to read them in place."""
    on_cpu = store.device.torch.type == "cpu"
    batch: list[Span] = []
    longest = 0
    for span in spans:
        if span.length > 1:
            yield from _prompt_blocks(span, site, store)
            continue
        first, stop = _first_seen(span.cached, site), span.cached + 1
        length = stop - first
        is_long = length * site.kv_heads * site.head_dim > _WORTH_A_CALL
        if on_cpu and is_long and _is_run(span, first, stop, store):
            yield _singles_block([span], site, store)
            continue
        if batch and (len(batch) + 1) * max(longest, length) > _GATHERED_TOKENS:
            yield _singles_block(batch, site, store)
            batch, longest = [], 0
        batch.append(span)
        longest = max(longest, length)
    if batch:
        yield _singles_block(batch, site, store)


def _slots(span: Span, first: int, stop: int, store: LayerStore) -> int | torch.Tensor:
    if _is_run(span, first, stop, store):
        return int(span.pages[first // store.page_size]) * store.page_size + first % store.page_size
    return store.device.upload(store.token_slots(span.pages, np.arange(first, stop)))


def _singles_block(spans: list[Span], site: AttentionSpec, store: LayerStore) -> Queries:
    if len(spans) == 1:
        span = spans[0]
        first, stop = _first_seen(span.cached, site), span.cached + 1
        return Queries(
            slice(span.row, span.row + 1), _slots(span, first, stop, store), stop - first, singles=1
        )
    firsts = np.array([_first_seen(span.cached, site) for span in spans])[:, None]
    lasts = np.array([span.cached for span in spans])[:, None]
    indices = firsts + np.arange((lasts - firsts).max() + 1)
    # A short sequence is padded with its own last token: a NaN from an unused slot would pass the mask.
    padded = np.minimum(indices, lasts)
    slots = np.concatenate(
        [store.token_slots(span.pages, row) for span, row in zip(spans, padded, strict=True)]
    )
    upload = store.device.upload
    rows = upload(np.array([span.row for span in spans]))
    return Queries(rows, upload(slots), indices.shape[1], len(spans), upload(indices <= lasts)[:, None, None])


def _prompt_blocks(span: Span, site: AttentionSpec, store: LayerStore) -> Iterator[Queries]:
    end = span.cached + span.length
    shift = span.row - span.cached
    if span.cached == 0 and _first_seen(end - 1, site) == 0 and not (site.softcap or site.sinks):
        yield Queries(slice(shift, shift + end), _slots(span, 0, end, store), end, causal=True)
        return
    for start in range(span.cached, end, _MASKED_QUERIES):
        first, stop = _first_seen(start, site), min(start + _MASKED_QUERIES, end)
        firsts = np.array([_first_seen(index, site) for index in range(start, stop)])
        seen = np.arange(first, stop)
        mask = store.device.upload((seen >= firsts[:, None]) & (seen <= np.arange(start, stop)[:, None]))
        yield Queries(
            slice(shift + start, shift + stop), _slots(span, first, stop, store), stop - first, 0, mask
        )


def two_way_blocks(span: Span, run: TwoWayRun, site: AttentionSpec, store: LayerStore) -> Iterator[Queries]:
    """Blocks for a run within `span`. Each of its tokens sees back as far as usual, and on to its end."""
    shift = span.row - span.cached
    for start in range(run.start, run.stop, _MASKED_QUERIES):
        stop = min(start + _MASKED_QUERIES, run.stop)
        firsts = np.array([_first_seen(index, site) for index in range(start, stop)])
        first, mask = int(firsts[0]), None
        if firsts[-1] > first:
            mask = store.device.upload(np.arange(first, run.stop) >= firsts[:, None])
        slots = _slots(span, first, run.stop, store)
        yield Queries(slice(shift + start, shift + stop), slots, run.stop - first, 0, mask)


def _read(kept: torch.Tensor, block: Queries) -> torch.Tensor:
    """The block's keys or values, as `[sequences, kv_heads, length, size]`."""
    _, heads, size = kept.shape
    slot = heads * size
    if isinstance(block.slots, int):
        strides = (block.length * slot, size, slot, 1)
        return kept.as_strided((1, heads, block.length, size), strides, block.slots * slot)
    return kept.index_select(0, block.slots).view(-1, block.length, heads, size).transpose(1, 2)


def attend_block(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None,
    site: AttentionSpec,
    block: Queries,
) -> torch.Tensor:
    """The results of the block's queries `q`, over the store's `keys` and `values`."""
    k, v = _read(keys, block), _read(values, block)
    # The heads that share a KV head pose as its queries, so that it is read once.
    q = q.view(block.singles, site.kv_heads, -1, site.head_dim) if block.singles else q.transpose(0, 1)[None]
    if site.softcap or site.sinks:
        out = _attend_by_hand(q, k, v, sinks, site, block.mask)
    else:
        grouped = not block.singles and site.heads != site.kv_heads
        out = scaled_dot_product_attention(
            q, k, v, block.mask, is_causal=block.causal, scale=site.scale, enable_gqa=grouped
        )
    return out.reshape(-1, site.heads, site.value_dim) if block.singles else out[0].transpose(0, 1)


def _attend_by_hand(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    site: AttentionSpec,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    """What `scaled_dot_product_attention` does, with the cap and the sinks that it lacks."""
    by_kv_head = (q.shape[0], site.kv_heads, -1)
    scores = q.reshape(*by_kv_head, site.head_dim).float() @ k.transpose(2, 3).float()
    scores = scores.view(*q.shape[:3], -1) * site.scale
    if site.softcap:
        scores = site.softcap * torch.tanh(scores / site.softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        extra = sinks.float().view(1, q.shape[1], -1, 1).expand(*q.shape[:3], 1)
        scores = torch.cat([scores, extra], -1)
    length = k.shape[2]
    weights = scores.softmax(-1)[..., :length].to(v.dtype)
    return (weights.reshape(*by_kv_head, length) @ v).view(*q.shape[:3], site.value_dim)
