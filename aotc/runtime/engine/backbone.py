"""Runs a decoder's program, with each stateful layer's backend at its cuts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch

from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.interface import Backend, BackendOptions, RunCut
from aotc.layers.layout import Layout, Span, TwoWayRuns
from aotc.layers.memory import WHOLE, Footprint, Memory, Reach, pages_for
from aotc.layers.table import LayerCuts, operator_of, read_layers
from aotc.runtime.device import open_device
from aotc.runtime.engine.image_embeddings import ImageEmbedder, ImageEmbeddings
from aotc.runtime.engine.preload import preloading
from aotc.runtime.execute.kernels import ProgramKernels
from aotc.runtime.sampling.kernels import bundle_samplers

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

# What runs the cuts of each kind of layer in one step.
BoundCuts: TypeAlias = Mapping[str, RunCut]

_USUAL_PAGE = 16  # the tokens in a page, where no kernel was compiled for one size


class _Terms(NamedTuple):
    """What a rank's backends need, and which steps a CUDA graph can hold. A `page_size` of 0 is any."""

    page_size: int
    needs_memory: bool
    captures_decode: bool
    captures_prefill: bool
    shares_prefixes: bool
    reaches: Sequence[Reach]


class Backbone:
    """One forward pass at a time, from token ids to logits.

    `has_states` holds on every rank of a model in which some layer keeps a state for each sequence.
    `gap_objection` names the layers, if there are any, that cannot skip a masked token inside a sequence.
    `reach_bytes` has what a token costs this rank, for each reach that a layer with pages has on any rank.
    Only a model that takes images has an `image_embedder`.
    """

    def __init__(self, rank: "Rank", attention: str | Callable[..., torch.Tensor]) -> None:
        program = rank.program("backbone")
        spec = program.spec_as(BackboneSpec)
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.long_rope_from, self.recomputes = spec.long_rope_from, spec.recomputes
        self._marks_padding = spec.marks_padding
        self.device = open_device(rank.device, rank.dtype)

        layers = read_layers(spec.layers)
        self.specs = [each for cuts in layers.values() for each in cuts.specs]
        options = BackendOptions(ProgramKernels(program.kernels, rank), attention)
        self._backends = {kind: layer.backend(specs, options) for kind, (layer, specs) in layers.items()}
        self._footprints = {kind: _footprints(cuts, self._backends[kind]) for kind, cuts in layers.items()}
        footprints = [each for listed in self._footprints.values() for each in listed]
        self.token_bytes = sum(each.token_bytes for each in footprints)
        self.sequence_bytes = sum(each.sequence_bytes for each in footprints)
        self.has_states = spec.is_hybrid
        self.sampling_kernels = bundle_samplers(options.kernels, spec)

        self.image_embedder = None
        if spec.rope_axes:
            self.image_embedder = ImageEmbedder(spec, rank.dtype, self.device)
        # The executor holds this dict and not the backbone, so that the two form no reference cycle.
        self._running: dict[str, RunCut] = {}
        ops = {operator_of(kind): partial(_run_cut, self._running, kind) for kind in layers}
        with preloading(self.device.torch, rank.dtype):
            self.executor = rank.executor("backbone", ops)
        self.huge_pages = rank.huge_pages(self.executor)
        agreed = _agreed_terms(layers, self._backends.values(), footprints, rank)
        self.shares_prefixes = agreed.shares_prefixes
        self.reach_bytes = {
            reach: sum(each.token_bytes for each in footprints if each.reach == reach)
            for reach in agreed.reaches
        }
        self.page_size, self.needs_memory = agreed.page_size or _USUAL_PAGE, agreed.needs_memory
        self.captures_decode, self.captures_prefill = agreed.captures_decode, agreed.captures_prefill
        self.gap_objection = "mixers" if spec.is_hybrid else _gap_objection(layers, rank)

    def allocate(
        self, *, pages: Mapping[Reach, int], slots: int, max_length: int, scratch: bool = False
    ) -> Memory:
        """What every layer keeps for `slots` sequences. A reach with no `pages` uses those of `WHOLE`."""
        return Memory(
            self._footprints,
            self.device,
            pages=pages.get(WHOLE, 0),
            windowed={reach: count for reach, count in pages.items() if reach != WHOLE},
            page_size=self.page_size,
            slots=slots,
            max_length=max_length,
            scratch=scratch,
        )

    def lay_out_whole(self, lengths: Sequence[int]) -> tuple[Memory, list[Span]]:
        """The spans of whole sequences, in memory that no running generation shares."""
        counts = [pages_for(length, self.page_size) for length in lengths]
        memory = self.allocate(
            pages={WHOLE: sum(counts)}, slots=len(lengths), max_length=max(lengths), scratch=True
        )
        spans = []
        row, page = 0, 1
        for slot, (length, count) in enumerate(zip(lengths, counts, strict=True), 1):
            spans.append(Span(row, length, 0, slot, np.arange(page, page + count)))
            memory.assign(slot, spans[-1].pages)
            row, page = row + length, page + count
        return memory, spans

    def bind(
        self,
        memory: Memory | None,
        positions: torch.Tensor,
        spans: Sequence[Span],
        decode_slots: torch.Tensor | None = None,
        two_way: TwoWayRuns = (),
    ) -> BoundCuts:
        """The cuts of any step. There may be no `memory` unless `needs_memory`."""
        return {
            kind: backend.bind(
                Layout(positions, spans, memory.stores[kind] if memory else None, decode_slots, two_way)
            )
            for kind, backend in self._backends.items()
        }

    def bind_decode(self, memory: Memory, slots: torch.Tensor, positions: torch.Tensor) -> BoundCuts:
        """The cuts of one new token in each of `slots`, for a CUDA graph. It needs `captures_decode`."""
        return {
            kind: backend.bind_decode(memory.stores[kind], slots, positions)
            for kind, backend in self._backends.items()
            if backend.bind_decode
        }

    def bind_prefill(self, memory: Memory, tiles: torch.Tensor) -> BoundCuts:
        """The cuts of the prompts' rows in `tiles`, for a CUDA graph. It needs `captures_prefill`."""
        return {
            kind: backend.bind_prefill(memory.stores[kind], tiles)
            for kind, backend in self._backends.items()
            if backend.bind_prefill
        }

    def run(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        logits_at: torch.Tensor,
        cuts: BoundCuts,
        images: ImageEmbeddings | None,
        last_positions: torch.Tensor | None = None,
        padding: Callable[[], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """The logits of the rows `logits_at`. Nothing is checked.

        `last_positions` says how far each row's sequence reaches, if that may be further than the row.
        `padding` tells which rows only fill up the batch. It is called only if the program can save by that.
        """
        more: Sequence[torch.Tensor] = images or ()
        if self.long_rope_from:
            more = [positions if last_positions is None else last_positions]
        if self._marks_padding:
            marks = padding() if padding else torch.zeros_like(positions, dtype=torch.bool)
            more = [*more, marks.view(-1, 1)]
        self._running.update(cuts)
        try:
            logits: torch.Tensor = self.executor.run(token_ids, positions, logits_at, *more)
            return logits
        finally:
            self._running.clear()


def _footprints(cuts: LayerCuts, backend: Backend) -> Sequence[Footprint]:
    footprints = backend.footprints or cuts.footprints()
    # A caller's backend is shown all of a sequence's slots, and may read any of them.
    return footprints if backend.needs_store else [replace(each, reach=WHOLE) for each in footprints]


def _agreed_terms(
    layers: Mapping[str, LayerCuts],
    backends: Collection[Backend],
    footprints: Sequence[Footprint],
    rank: "Rank",
) -> _Terms:
    """What holds for every rank, so that all schedule alike even if some code failed its check on only one.

    The page size decides when a request is admitted, and graphs decide when its end token is seen.
    """
    # torch's kernels run a piece that has no artifact, and they may wait for the device.
    compiled = all(piece.artifacts for piece in rank.program("backbone").pieces.values())
    # A caller's backend may keep memory of its own, which would lack the tokens that were skipped.
    shares = all(each.needs_store for each in backends)
    ours = _Terms(
        max((each.page_size for each in backends), default=0),
        any(each.needs_store for each in backends),
        compiled and all(each.bind_decode for each in backends),
        compiled and all(each.bind_prefill for each in backends),
        shares and all(layer.shares_prefixes(each) for layer, specs in layers.values() for each in specs),
        sorted({each.reach for each in footprints if each.token_bytes}),
    )
    if rank.group is None:
        return ours
    page_sizes, needs, decodes, prefills, sharing, reaches = zip(*rank.group.exchange(ours), strict=True)
    on_any = sorted({Reach(*each) for listed in reaches for each in listed})
    return _Terms(max(page_sizes), any(needs), all(decodes), all(prefills), all(sharing), on_any)


def _gap_objection(layers: Mapping[str, LayerCuts], rank: "Rank") -> str | None:
    objections = [layer.gap_objection(each) for layer, specs in layers.values() for each in specs]
    # Stages have different layers, and one that went on with a call that another refused would be a call
    # behind it from then on.
    if rank.group is not None and rank.manifest.recipe.pp > 1:
        objections = [each for listed in rank.group.exchange(objections) for each in listed]
    return next(filter(None, objections), None)


def _run_cut(running: BoundCuts, kind: str, *args: object) -> torch.Tensor:
    return running[kind](*args)
