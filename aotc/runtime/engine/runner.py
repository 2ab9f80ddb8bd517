"""Launches the scheduler's steps on the device."""

from collections.abc import Callable

import numpy as np
import torch

from aotc.runtime.cuts.kv_store import KVStore
from aotc.runtime.cuts.layout import Layout, row_indices
from aotc.runtime.cuts.mixers import Mixing, allocate_states
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.graphs import Graphs
from aotc.runtime.engine.image_embeddings import SeatedImages
from aotc.runtime.engine.prompt_graphs import MOST_PROMPTS, PaddedPrompts, PromptGraphs
from aotc.runtime.engine.sampled import Choices, Chosen
from aotc.runtime.engine.scheduler import Batch
from aotc.runtime.sampling.rules import apply_rules
from aotc.runtime.sampling.sampler import Mode, Sampler


class Runner:
    """Owns what generation keeps on the device. Each seat's latest token stays there for its next step."""

    def __init__(self, backbone: Backbone, store: KVStore) -> None:
        self.store = store
        self._backbone = backbone
        self._sampler = Sampler(store.device, store.seats, backbone.vocab_size)
        self._choices = Choices(store.device, store.seats, max(store.seats + 1, MOST_PROMPTS))
        self._latest = self._choices.tokens
        self._kept_logits: torch.Tensor | None = None
        self._states = allocate_states(backbone.states or (), store.seats, store.device.torch)
        self._images = SeatedImages(backbone.overlays, store.seats) if backbone.overlays else None

    def launch(self, step: Batch, graphs: Graphs | None, prompt_graphs: PromptGraphs | None) -> None:
        """Starts `step`, which `finish` must follow before another is launched."""
        for seated in step.admitted:
            self.store.assign(seated.seat, seated.pages)
            self._sampler.assign(seated.seat, seated.request.params, seated.request.key)
            if self._images:
                self._images.assign(seated.seat, seated.request.images)
        if step.chunks:
            done = prompt_graphs is not None and prompt_graphs.run(step)
        else:
            done = graphs is not None and graphs.replay(step.spans, step.mode)
        if not done:
            self._run(step)

    def finish(self, step: Batch) -> Callable[[], Chosen]:
        """Starts to read what `step` chose. If it has rules, the host must have all earlier tokens."""
        if step.mode is Mode.RULED:
            self._choose_by_rules(step)
        return self._choices.read(len(step.spans))

    def decode(self, seats: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, mode: Mode) -> None:
        """One token for each of `seats`, with no help from the host: the step that a graph captures."""
        assert self._backbone.kernels is not None
        attend = self._backbone.kernels.decode(self.store, seats, positions)
        mixing = Mixing(self._states, seats) if self._states else None
        overlay = self._images.decode(seats) if self._images else None
        logits = self._backbone.run(
            self._latest.index_select(0, seats), positions, rows, attend, mixing, overlay
        )
        self._choose(logits, seats, positions, mode)

    def prefill(self, prompts: PaddedPrompts, mode: Mode) -> None:
        """Chunks of prompts, with no help from the host. It serves no model with states or images."""
        assert self._backbone.kernels is not None
        token_ids, positions, seats, last_rows, tiles = prompts
        attend = self._backbone.kernels.prefill(self.store, tiles)
        logits = self._backbone.run(token_ids, positions, last_rows, attend, None, None)
        self._choose(logits, seats, positions.index_select(0, last_rows), mode)

    def _choose(self, logits: torch.Tensor, seats: torch.Tensor, positions: torch.Tensor, mode: Mode) -> None:
        if mode is Mode.RULED:
            # The first such step is never a capture, so this is in no graph's memory.
            if self._kept_logits is None:
                self._kept_logits = logits.new_empty(len(self._latest), logits.shape[1])
            self._kept_logits.index_copy_(0, seats, logits)
        else:
            tokens = self._sampler.choose(logits, seats, positions, mode, self._choices.best(logits))
            self._latest.index_copy_(0, seats, tokens)

    def _choose_by_rules(self, step: Batch) -> None:
        assert self._kept_logits is not None
        requests = [seated.request for seated in step.takers.values()]
        spans = [step.spans[row] for row in step.takers]
        rows, seats, positions = self.store.device.upload(
            np.array([list(step.takers), [s.seat for s in spans], [s.cached + s.length - 1 for s in spans]])
        )
        scores = apply_rules(
            self._kept_logits.index_select(0, seats),
            [request.rules for request in requests],
            [request.tokens() for request in requests],
        )
        mode, best = max(Mode.of(request.params) for request in requests), scores.new_empty(len(scores))
        self._latest.index_copy_(0, seats, self._sampler.choose(scores, seats, positions, mode, best))
        # Only what is not finite matters, and a finite score may overflow in the logits' dtype.
        faults = best.masked_fill_(best.isfinite(), 0).to(self._kept_logits.dtype)
        self._choices.best(self._kept_logits).index_copy_(0, rows, faults)

    def _run(self, step: Batch) -> None:
        if step.decodes:
            self._backbone.huge_pages.move()
        upload = self.store.device.upload
        seats = upload(np.array([span.seat for span in step.spans]))
        positions = upload(row_indices(step.spans))
        last_rows = upload(np.array([span.row + span.length - 1 for span in step.spans]))
        token_ids = self._latest.index_select(0, seats[: step.decodes])
        if step.chunks:
            token_ids = torch.cat([token_ids, upload(np.concatenate(step.chunks))])
        attend = self._backbone.bind(Layout(positions, step.spans, self.store, step.decodes))
        prompts = step.spans[step.decodes :]
        mixing = Mixing(self._states, seats[: step.decodes], prompts) if self._states else None
        overlay = self._images.step(step.spans) if self._images else None
        logits = self._backbone.run(token_ids, positions, last_rows, attend, mixing, overlay)
        # A chunk in the middle of a prompt gets a token too, which nothing reads.
        self._choose(logits, seats, positions.index_select(0, last_rows), step.mode)
