"""The generation loop, which every caller of one model shares."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from aotc.runtime.cuts.kv_store import KVStore
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import seat_count
from aotc.runtime.engine.graphs import Graphs, graph_sizes
from aotc.runtime.engine.prompt_graphs import PromptGraphs
from aotc.runtime.engine.runner import BatchRunner
from aotc.runtime.engine.sampled import Sampled
from aotc.runtime.engine.scheduler import Request, Running, Scheduler
from aotc.runtime.sampling.sampler import Mode
from aotc.runtime.sampling.scores import no_choice

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


class Engine:
    """Steps all requests together, whoever made them. The caller holds the model's lock, but for `abandon`.

    There is no thread of its own: whoever waits for a token runs the next step. So a stream that nobody reads
    is carried to its end by other calls, and cannot keep its pages from them.
    """

    def __init__(self, rank: "Rank", backbone: Backbone, pages: int, max_length: int) -> None:
        device = self._device = backbone.device
        self._group = rank.group
        self._stats = rank.stats
        slots = seat_count(backbone, rank.group, pages)
        with torch.inference_mode(), device.in_order():
            store = KVStore(
                backbone.sites,
                device,
                pages=pages,
                page_size=backbone.page_size,
                seats=slots,
                max_length=max_length,
            )
            self._runner = BatchRunner(backbone, store)
        self.capacity = pages * backbone.page_size
        self._graphs = self._prompt_graphs = None
        recipe = rank.manifest.recipe
        # torch's kernels run a piece that has no artifact, and they may wait for the device.
        compiled = all(piece.artifacts for piece in rank.program("backbone").pieces.values())
        capturable = device.can_capture and rank.capturable and compiled
        if capturable and backbone.kernels is not None and recipe.level >= 2:
            if rank.group is not None:
                rank.group.captured_on(device)
            self._graphs = Graphs(
                self._runner.decode, device, graph_sizes(recipe.batch_sizes, slots), rank.stats
            )
            # The host places a prompt's states and images.
            if not (backbone.states or backbone.overlays):
                self._prompt_graphs = PromptGraphs(self._runner.prefill, device, rank.stats)
        self._requests: list[Request] = []
        self._interrupted = False
        self._launched: deque[tuple[dict[int, Running], Callable[[], Sampled]]] = deque()
        self._start_again()

    def capture_graphs(self) -> None:
        """Captures every graph that generation can use."""
        with torch.inference_mode(), self._device.in_order():
            if self._graphs is not None:
                self._graphs.capture_all()
            if self._prompt_graphs is not None:
                self._prompt_graphs.capture_all()

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues `requests` behind those that are there."""
        unfinished = [request for request in self._requests if not request.finished]
        if self._group is not None:
            for request in unfinished:
                request.cancelled = bool(self._group.min_int(int(request.abandoned)))
        self._requests = [*unfinished, *requests]
        self._scheduler.waiting.extend(requests)

    def abandon(self, requests: Sequence[Request]) -> None:
        """Gives up on `requests`. It takes no lock, because a dropped stream calls it from a finalizer."""
        for request in requests:
            request.abandoned = True
            # Ranks may collect a stream at different times, so they agree on it in the next `submit`.
            if self._group is None:
                request.cancelled = True

    def advance(self) -> None:
        """Launches a step if there is one, and hands out the tokens that are due."""
        if self._interrupted:
            self._start_again()
        self._interrupted = True
        batch = self._scheduler.next_batch()
        ahead = 0
        if batch is not None:
            with torch.inference_mode(), self._device.in_order():
                self._runner.launch(batch, self._graphs, self._prompt_graphs)
                if batch.mode is Mode.RULED:
                    # The rules need the last step's tokens. The device runs this step's layers meanwhile.
                    self._hand_out(ahead=0)
                wait = self._runner.finish(batch)
            self._launched.append((batch.sampling, wait))
            self._stats.count("steps")
            # With graphs, a step is read once the next is launched, so the device never waits for the host.
            # The last prompt's is read now: its first token should not wait for a capture.
            last_prompt = bool(batch.chunks) and not self._scheduler.waiting
            ahead = int(self._graphs is not None and not last_prompt)
        self._hand_out(ahead)
        self._interrupted = False

    def _hand_out(self, ahead: int) -> None:
        """Waits for all launched steps but the last `ahead`, and gives their tokens to their requests."""
        while len(self._launched) > ahead:
            sampling, wait = self._launched.popleft()
            tokens, best = wait()
            for row, running in sampling.items():
                # A step launched ahead may have run past an end token.
                if running.request.finished:
                    continue
                if math.isfinite(best[row]):
                    running.request.output.append(tokens[running.slot])
                else:
                    running.request.error = no_choice(best[row])

    def _start_again(self) -> None:
        """Forgets all but the requests' tokens: an error or Ctrl-C may have left a step half done."""
        store = self._runner.store
        self._launched.clear()
        self._scheduler = Scheduler(
            pages=store.pages,
            page_size=store.page_size,
            slots=store.seats,
            step_tokens=self._device.step_tokens,
        )
        self._scheduler.waiting.extend(self._requests)
        self._interrupted = False
