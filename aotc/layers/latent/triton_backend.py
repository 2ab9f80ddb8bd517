"""Latent attention with the bundle's compiled Triton kernels. cuBLAS does what involves the weight."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from aotc.ir import codec
from aotc.ir.specs.kernels import kernel_key
from aotc.layers.attention.triton_backend import PAGE_SIZE
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch, TritonKernel
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.torch_backend import head_groups, written_slots
from aotc.layers.layout import Layout, Span, prefill_tiles
from aotc.layers.memory import LayerStore

# What the compiled kernels and this file agree on. A change to `MOST_SPLITS` needs a new convention.
CONVENTION = 1
MOST_SPLITS = 128  # blocks that may share one sequence's context in a decode step
BAND_HEADS = 32  # the most heads that a block of a decode step serves

ROLES = ("prefill", "expanded_prefill", "decode", "split_decode")
_BLOCKS_TO_FILL = 264  # about as many as a large GPU runs at once
_MOST_GATHERED = 1 << 18  # bounds the copy of the latents that a step expands


def kernel(role: str, site: LatentSpec) -> TritonKernel:
    """One of `ROLES`, for one site."""
    return TritonKernel(
        name=kernel_key(f"latent_{role}", codec.store_spec("latent_attention", site)),
        label=f"latent {role} kernel",
        convention=CONVENTION,
        page_size=PAGE_SIZE,
        launcher=f"aotc.compiler.backend.gpu.kernels.latent.launchers:{role}",
        check=f"aotc.checker.latent:check_{role}",
        spec=site,
    )


def kernels(sites: Sequence[LatentSpec]) -> list[TritonKernel]:
    """Every kernel that these sites need."""
    return [kernel(role, site) for role in ROLES for site in dict.fromkeys(sites)]


class TritonLatent:
    """Makes each step's cut from the kernels that `find` gives by name."""

    def __init__(self, sites: Sequence[LatentSpec], find: Callable[[str], Launch]) -> None:
        self._sites = sites
        self._launch = functools.cache(lambda role, number: find(kernel(role, sites[number]).name))

    def __call__(self, layout: Layout) -> RunCut:
        store, slots, count = layout.store, layout.decode_slots, layout.decodes
        assert store is not None
        if slots is None or not count:
            return self._prompts(store, layout.spans)
        decode = self.decode(store, slots, layout.positions[:count])
        if count == len(layout.spans):
            return decode
        prompts = self._prompts(store, layout.spans[count:])

        def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
            out = prompts(q, latents, weight, number)
            out[:count] = decode(q[:count], latents[:count], weight, number)
            return out

        return attend

    def decode(
        self, store: LayerStore, slots: Tensor, positions: Tensor, splits: int | None = None
    ) -> RunCut:
        """The cut for one new token in each of `slots`. It never waits, so it can be captured.

        By default each context is split between as many blocks as fill the chip.
        """
        count = len(slots)
        scratch: dict[LatentSpec, list[Tensor]] = {}
        for site in set(self._sites):
            parts = splits or min(_BLOCKS_TO_FILL // (count * -(-site.heads // BAND_HEADS)), MOST_SPLITS)
            shapes = [(count, site.heads, parts, site.rank), (count, site.heads, parts)]
            if parts > 1:
                scratch[site] = [torch.empty(s, dtype=torch.float32, device=slots.device) for s in shapes]

        def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
            more = scratch.get(self._sites[number], [])
            inputs = [latents, *store.layers[number], store.table, slots, positions, *more]
            return self._absorbed("split_decode" if more else "decode", number, q, weight, inputs)

        return attend

    def prefill(self, store: LayerStore, tiles: Tensor) -> RunCut:
        """Absorbed attention for the rows in `tiles`. The other rows of its result hold anything."""

        def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
            inputs = [latents, *store.layers[number], store.table, tiles]
            return self._absorbed("prefill", number, q, weight, inputs)

        return attend

    def expanded_prefill(self, store: LayerStore, spans: Sequence[Span]) -> RunCut:
        """Expanded attention for the last rows of a step, which are those of `spans`."""
        upload, written = store.device.upload, written_slots(store, spans)
        contexts = [store.token_slots(span.pages, np.arange(span.cached + span.length)) for span in spans]
        starts = np.cumsum([0, *map(len, contexts[:-1])])
        gathered = upload(np.concatenate(contexts))
        # In place of a slot, a tile has the place among the gathered tokens where its sequence starts.
        placed = [span._replace(slot=start) for span, start in zip(spans, starts, strict=True)]
        tiles = upload(np.array(prefill_tiles(placed), dtype=np.int32))

        def attend(q: Tensor, latents: Tensor, weight: Tensor, number: int) -> Tensor:
            site, [kept] = self._sites[number], store.layers[number]
            kept.index_copy_(0, written, latents[spans[0].row :])
            context, launch = kept.index_select(0, gathered), self._launch("expanded_prefill", number)
            results = []
            for queries, rows in head_groups(site, len(context), q, weight):
                by_head = linear(context[:, : site.rank], rows).view(len(context), queries.shape[1], -1)
                # A copy, since a view of some heads is contiguous if it has one row, but is not aligned.
                queries = (
                    q if queries.shape == q.shape else queries.clone(memory_format=torch.contiguous_format)
                )
                results += launch([queries, by_head, context, tiles])
            return results[0] if len(results) == 1 else torch.cat(results, 1)

        return attend

    def _prompts(self, store: LayerStore, spans: Sequence[Span]) -> RunCut:
        fits = sum(span.cached + span.length for span in spans) <= _MOST_GATHERED
        if fits and self._sites[0].is_worth_expanding(spans):
            return self.expanded_prefill(store, spans)
        return self.prefill(store, store.device.upload(np.array(prefill_tiles(spans), dtype=np.int32)))

    def _absorbed(self, role: str, number: int, q: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        site = self._sites[number]
        for_queries, for_results = site.split_weight(weight)
        absorbed = _by_head(q[..., : site.own_dim], for_queries)
        return _by_head(self._launch(role, number)([absorbed, q, *inputs])[0], for_results)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """`[rows, heads, size]` times each head's matrix. cuBLAS takes the strides, so nothing is copied."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
