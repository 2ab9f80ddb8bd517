"""Launches the scheduler's steps on the device."""

from collections.abc import Callable

import numpy as np
import torch

from aotc.runtime.decoder.backbone import Backbone
from aotc.runtime.decoder.graphs import Graphs
from aotc.runtime.decoder.kv_store import KVStore
from aotc.runtime.decoder.layout import Layout, row_indices
from aotc.runtime.decoder.mixers import Mixing, allocate_states
from aotc.runtime.decoder.overlay import SeatedImages
from aotc.runtime.decoder.prompt_graphs import PaddedPrompts, PromptGraphs
from aotc.runtime.decoder.sampling import Mode, Sampler
from aotc.runtime.decoder.scheduler import Step


class Runner:
    """Owns what generation keeps on the device. Each seat's latest token stays there for its next step."""

    def __init__(self, backbone: Backbone, store: KVStore) -> None:
        self.store = store
        self._backbone = backbone
        self._sampler = Sampler(store.device, store.seats, backbone.vocab_size)
        self._latest = torch.zeros(store.seats + 1, dtype=torch.int64, device=store.device.torch)
        self._states = allocate_states(backbone.states or (), store.seats, store.device.torch)
        self._images = SeatedImages(backbone.overlays, store.seats) if backbone.overlays else None

    def launch(
        self, step: Step, graphs: Graphs | None, prompt_graphs: PromptGraphs | None
    ) -> Callable[[], list[int]]:
        """Starts `step`. The result waits for it and gives the latest token of each seat."""
        for seated in step.admitted:
            self.store.assign(seated.seat, seated.pages)
            self._sampler.assign(seated.seat, seated.request.sampling, seated.request.key)
            if self._images:
                self._images.assign(seated.seat, seated.request.images)
        if step.chunks:
            done = prompt_graphs is not None and prompt_graphs.run(step)
        else:
            done = graphs is not None and graphs.replay(step.spans, step.mode)
        if not done:
            self._run(step)
        return self.store.device.read(self._latest)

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
        self._latest.index_copy_(0, seats, self._sampler.choose(logits, seats, positions, mode))

    def _run(self, step: Step) -> None:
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
