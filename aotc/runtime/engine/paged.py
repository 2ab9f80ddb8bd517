"""Runs a decoder's requests for an engine, in batches that share one paged KV store."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.batch import Running
from aotc.runtime.engine.capacity import Capacity
from aotc.runtime.engine.engine import Accept
from aotc.runtime.engine.graphs import Graphs, graph_sizes
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.prefixes import DecoderState
from aotc.runtime.engine.prompt_graphs import PromptGraphs, step_shapes
from aotc.runtime.engine.runner import BatchRunner
from aotc.runtime.engine.sampled import Sampled
from aotc.runtime.engine.scheduler import Policy, Scheduler, Waiting
from aotc.runtime.engine.usage import Usage
from aotc.runtime.sampling.sampler import Mode

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


class PagedBatcher:
    """Plans each batch anew, so a request joins once there are pages for it, and leaves when it ends."""

    def __init__(
        self,
        rank: "Rank",
        backbone: Backbone,
        capacity: Capacity,
        context_length: int,
        prefix_caching: bool = True,
    ) -> None:
        device = self._device = backbone.device
        self._stats, slots = rank.stats, capacity.slots
        self._borrows_weights = rank.borrows_weights
        with torch.inference_mode(), device.in_order():
            memory = backbone.allocate(pages=capacity.pages, slots=slots, max_length=context_length)
            self._runner = BatchRunner(backbone, memory)
        self.max_length = capacity.longest(context_length, backbone.page_size)
        cause = "the context length" if self.max_length == context_length else "all that the KV store holds"
        self.max_length_reason = f"{self.max_length} tokens is {cause}"
        self._graphs = self._prompt_graphs = None
        recipe = rank.manifest.recipe
        if device.can_capture and rank.capturable and backbone.captures_decode and recipe.level >= 2:
            if rank.group is not None:
                rank.group.captured_on(device)
            runner, sizes = self._runner, graph_sizes(recipe.batch_sizes, slots)
            self._graphs = Graphs(runner.decode, runner.choose, device, sizes, rank.stats)
            # The host places a prompt's images.
            if backbone.captures_prefill and not backbone.image_embedder:
                shapes = step_shapes(device.step_tokens, slots, backbone.hidden_size)
                self._prompt_graphs = PromptGraphs(runner.prefill, runner.choose, device, shapes, rank.stats)
        self._launched: deque[tuple[dict[int, Running], Callable[[], Sampled]]] = deque()
        self.shares_prefixes = prefix_caching and backbone.shares_prefixes
        policy = Policy(
            device.step_tokens, self.shares_prefixes, backbone.long_rope_from, backbone.recomputes
        )
        self._scheduler = Scheduler(memory, policy)

    def capture_graphs(self) -> None:
        """Captures every graph that generation can use."""
        with torch.inference_mode(), self._device.in_order():
            if self._graphs is not None:
                self._graphs.capture_all()
            if self._prompt_graphs is not None:
                self._prompt_graphs.capture_all()

    def forget_prefixes(self) -> None:
        """Lets no later request use what has been computed so far. Call it when the weights change."""
        self._scheduler.forget_prefixes()

    def usage(self) -> Usage:
        """How busy the store is. Any thread may call this."""
        return self._scheduler.usage()

    def holds_at_once(self, rows: int, length: int) -> bool:
        """Whether one step could take `rows` tokens that end a sequence of this length."""
        memory = self._runner.memory
        tables = [(reach, table) for reach, table in memory.tables.items() if table.pages]
        return all(reach.pages(length, memory.page_size, rows) <= table.pages for reach, table in tables)

    def add(self, state: DecoderState) -> None:
        # The caller can change its tensors between calls, in ways that leave no trace.
        if self._borrows_weights:
            self.forget_prefixes()
        self._scheduler.waiting.append(Waiting(state))

    def run(self, accept: Accept[PromptImages | None]) -> None:
        batch = self._scheduler.next_batch()
        ahead = 0
        if batch is not None:
            with torch.inference_mode(), self._device.in_order():
                for table in self._runner.memory.tables.values():
                    table.send()
                self._runner.launch(batch, self._graphs, self._prompt_graphs)
                if batch.mode is Mode.RULED:
                    # The rules need the last step's tokens. The device runs this step's layers meanwhile.
                    self._read_launched(accept, ahead=0)
                wait = self._runner.finish(batch)
            self._launched.append((batch.sampling, wait))
            self._stats.count("steps")
            # With graphs, a step is read once the next is launched, so the device never waits for the host.
            # The last prompt's is read now: its first token should not wait for a capture.
            last_prompt = bool(batch.chunks) and not self._scheduler.waiting
            ahead = int(self._graphs is not None and not last_prompt)
        self._read_launched(accept, ahead)
        self._scheduler.release_if_idle()

    def _read_launched(self, accept: Accept[PromptImages | None], ahead: int) -> None:
        """Waits for all launched steps but the last `ahead`, and passes on their tokens."""
        while len(self._launched) > ahead:
            sampling, wait = self._launched.popleft()
            tokens, best = wait()
            # A NaN can pass a mask, and so spoil the keys of earlier tokens that a sound prompt shares.
            if math.isnan(sum(best)):
                self.forget_prefixes()
            for row, running in sampling.items():
                accept(running.state, (tokens[running.slot],), best[row])

    def restart(self, states: Iterable[DecoderState]) -> None:
        self._launched.clear()
        self._scheduler.restart(states)
