"""Launches the scheduler's steps on the device."""

from collections.abc import Callable

import numpy as np
import torch

from aotc.layers.layout import row_indices
from aotc.layers.memory import SPARE, Memory
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.batch import Batch
from aotc.runtime.engine.choosing import changed_scores, record_logprobs
from aotc.runtime.engine.graphs import Graphs
from aotc.runtime.engine.image_embeddings import RunningImages
from aotc.runtime.engine.mixed import mixed_cuts
from aotc.runtime.engine.prompt_graphs import PaddedStep, PromptGraphs, most_spans
from aotc.runtime.engine.prompt_scores import PromptScores, ScoredChunk
from aotc.runtime.engine.sampled import Sampled, SampledBuffer
from aotc.runtime.sampling.sampler import Mode, Sampler


class BatchRunner:
    """Owns what generation keeps on the device. Each slot's latest token stays there for its next step."""

    def __init__(self, backbone: Backbone, memory: Memory) -> None:
        self.memory = memory
        self._backbone = backbone
        self._sampler = Sampler(backbone.device, memory.slots, backbone.vocab_size, backbone.sampling_kernels)
        self._sampled = SampledBuffer(backbone.device, memory.slots, most_spans(memory.slots))
        self._latest = self._sampled.tokens
        self._kept_logits: torch.Tensor | None = None
        self._prompt_scores = PromptScores(backbone.device)
        # What writes the launched batch's log-probabilities to their reports, once they are on the host.
        self._records: list[Callable[[], None]] = []
        embedder = backbone.image_embedder
        self._images = RunningImages(embedder, memory.slots) if embedder else None

    def launch(self, batch: Batch, graphs: Graphs | None, prompt_graphs: PromptGraphs | None) -> None:
        """Starts `batch`, which `finish` must follow before another is launched."""
        self._records = []
        for running in batch.admitted:
            request = running.state.request
            self._sampler.assign(running.slot, request.params, request.key)
            self._prompt_scores.assign(running.slot, running.state)
            if self._images:
                self._images.assign(running.slot, request.inputs)
        scored = self._prompt_scores.among(batch.spans[batch.decodes :]) if batch.chunks else []
        if batch.chunks:
            is_plain = not batch.long_spans and not scored
            done = prompt_graphs is not None and is_plain and prompt_graphs.run(batch)
        else:
            done = graphs is not None and graphs.replay(batch.spans, batch.mode)
        if not done:
            self._run(batch, scored)

    def finish(self, batch: Batch) -> Callable[[], Sampled]:
        """Starts to read what `batch` sampled. If it has rules, the host must have all earlier tokens."""
        if batch.mode is Mode.RULED:
            self._choose_by_rules(batch)
        wait, records = self._sampled.read(len(batch.spans)), self._records

        def record_and_wait() -> Sampled:
            for record in records:
                record()
            return wait()

        return record_and_wait if records else wait

    def decode(self, slots: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The logits of one token for each of `slots`, with no help from the host, so a graph can hold it."""
        cuts = self._backbone.bind_decode(self.memory, slots, positions)
        images = self._images.decode(slots) if self._images else None
        token_ids = self._latest.index_select(0, slots)
        return self._backbone.run(token_ids, positions, rows, cuts, images, padding=lambda: slots == SPARE)

    def prefill(self, step: PaddedStep) -> torch.Tensor:
        """The same for chunks of prompts, after any decodes. It serves no model that takes images."""
        token_ids, slots = step.token_ids, step.decode_slots
        cuts = self._backbone.bind_prefill(self.memory, step.tiles)
        if len(slots):
            is_decode, first = slots != SPARE, token_ids[: len(slots)]
            torch.where(is_decode, self._latest.index_select(0, slots), first, out=first)
            decodes = self._backbone.bind_decode(self.memory, slots, step.decode_positions)
            cuts = mixed_cuts(cuts, decodes, is_decode)

        def padding() -> torch.Tensor:
            return torch.arange(len(token_ids), device=token_ids.device) > step.last_rows.max()

        return self._backbone.run(token_ids, step.positions, step.last_rows, cuts, None, padding=padding)

    def choose(self, logits: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, mode: Mode) -> None:
        """Ends a step with the next token of each of `slots`, or keeps the logits if rules must see them."""
        if mode is Mode.RULED:
            # The first such step is never a capture, so this is in no graph's memory.
            if self._kept_logits is None:
                self._kept_logits = logits.new_empty(len(self._latest), logits.shape[1])
            self._kept_logits.index_copy_(0, slots, logits)
        else:
            tokens = self._sampler.choose(logits, slots, positions, mode, self._sampled.best(logits))
            self._latest.index_copy_(0, slots, tokens)

    def _choose_by_rules(self, batch: Batch) -> None:
        assert self._kept_logits is not None
        states = [running.state for running in batch.sampling.values()]
        spans = [batch.spans[row] for row in batch.sampling]
        rows, slots, positions = self._backbone.device.upload(
            np.array(
                [list(batch.sampling), [s.slot for s in spans], [s.cached + s.length - 1 for s in spans]]
            )
        )
        logits = self._kept_logits.index_select(0, slots)
        scores = changed_scores(logits, states, [state.tokens() if state.rules else () for state in states])
        mode = max(Mode.of(state.request.params) for state in states)
        best = scores.new_empty(len(scores))
        tokens = self._sampler.choose(scores, slots, positions, mode, best)
        self._latest.index_copy_(0, slots, tokens)
        self._records += record_logprobs(self._backbone.device, logits, tokens, states)
        # Only what is not finite matters, and a finite score may overflow in the logits' dtype.
        faults = best.masked_fill_(best.isfinite(), 0).to(self._kept_logits.dtype)
        self._sampled.best(self._kept_logits).index_copy_(0, rows, faults)

    def _last_positions(self, batch: Batch) -> np.ndarray:
        # It only matters whether they reach the limit.
        positions = row_indices(batch.spans)
        for span in batch.long_spans:
            positions[span.row : span.row + span.length] = self._backbone.long_rope_from
        return positions

    def _run(self, batch: Batch, scored: list[ScoredChunk]) -> None:
        if batch.decodes:
            self._backbone.huge_pages.move()
        upload = self._backbone.device.upload
        slots = upload(np.array([span.slot for span in batch.spans]))
        positions = upload(row_indices(batch.spans))
        count = len(batch.spans)
        wanted = [span.row + span.length - 1 for span in batch.spans]
        logits_at = upload(np.array(wanted + [row for chunk in scored for row in chunk.rows]))
        decode_slots = slots[: batch.decodes]
        token_ids = self._latest.index_select(0, decode_slots)
        if batch.chunks:
            token_ids = torch.cat([token_ids, upload(np.concatenate(batch.chunks))])
        images, two_way = self._images.for_spans(batch.spans) if self._images else (None, ())
        cuts = self._backbone.bind(self.memory, positions, batch.spans, decode_slots, two_way)
        last_positions = upload(self._last_positions(batch)) if batch.long_spans else None
        logits = self._backbone.run(token_ids, positions, logits_at, cuts, images, last_positions)
        if scored:
            self._records.append(self._prompt_scores.record(logits[count:], scored))
            logits, logits_at = logits[:count], logits_at[:count]
        # A chunk in the middle of a prompt gets a token too, which nothing reads.
        self.choose(logits, slots, positions.index_select(0, logits_at), batch.mode)
