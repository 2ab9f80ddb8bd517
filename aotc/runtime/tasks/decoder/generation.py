"""Puts a decoder behind an engine: starts it when it is first needed, and makes its requests."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from aotc.errors import InputMismatch
from aotc.runtime.closing import closed_error
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import Limit, StoreOptions, divide_budget
from aotc.runtime.engine.client import Client
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.paged import PagedBatcher
from aotc.runtime.engine.request import Request
from aotc.runtime.engine.usage import Usage
from aotc.runtime.locks import FairLock
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import NO_NOISE, fresh_seed, noise_key

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

DecoderRequest: TypeAlias = Request[PromptImages | None]
_Started: TypeAlias = tuple[PagedBatcher, Client[PromptImages | None]]


class Generation:
    """Starts the engine on first use, since a caller of `step` alone never needs its KV store."""

    def __init__(
        self, rank: "Rank", backbone: Backbone, lock: FairLock, context: Limit, store: StoreOptions
    ) -> None:
        self._rank = rank
        self._backbone = backbone
        self._lock = lock
        self._context = context
        self._group = rank.group
        self._started: _Started | None = None
        self._closed = False
        self._store = store
        if store.kv_cache_bytes:
            divide_budget(backbone, rank.group, context.tokens, store)  # Refuses too few bytes.

    def client(self) -> Client[PromptImages | None]:
        """What every caller of this model runs its requests through."""
        _, client = self._start()
        return client

    def limit(self) -> Limit:
        """The context length, or the size of the KV store if that is less."""
        batcher, _ = self._start()
        if batcher.max_length < self._context.tokens:
            return Limit(batcher.max_length, "that is all the KV store holds: raise kv_cache_bytes")
        return self._context

    def usage(self) -> Usage:
        """How busy the store is, if there is one yet. It takes no lock."""
        started = self._started
        return started[0].usage() if started else Usage()

    def shares_prefixes(self) -> bool:
        """Whether a request may skip a prefix that another has computed."""
        batcher, _ = self._start()
        return batcher.shares_prefixes

    def change_weights(self, change: Callable[[], None]) -> None:
        """Runs `change` between steps. No later request shares what was computed before it."""

        def run() -> None:
            if self._started:
                self._started[0].forget_prefixes()
            change()

        self._lock.run(run)

    def check_images(self, images: PromptImages) -> None:
        """Refuses an image whose tokens must be in one step, if the store could never hold them."""
        batcher, _ = self._start()
        for run in images.two_way:
            if not batcher.holds_at_once(run.stop - run.start, run.stop):
                raise InputMismatch(
                    f"the KV store cannot hold {run.stop - run.start} image tokens beside a sliding window",
                    "raise kv_cache_bytes",
                )

    def capture_graphs(self) -> None:
        """Captures every graph that generation can use."""
        batcher, _ = self._start()
        self._lock.run(batcher.capture_graphs)

    def requests(self, prompts: list[np.ndarray], params: SamplingParams) -> list[DecoderRequest]:
        """A request with no images for each of `prompts`, which must be valid and within the limit."""
        for ids in prompts:
            params.new_tokens(len(ids))  # Refuses a prompt that leaves nothing of `max_length`.
        if not params.temperature:
            return [Request(ids, params, NO_NOISE, None) for ids in prompts]
        if params.seed is not None:
            return [Request(ids, params, noise_key(params.seed, ids), None) for ids in prompts]
        # With no seed each prompt gets a different one, so that equal prompts give different samples.
        seeds = enumerate(prompts, self._agreed_seed())
        return [Request(ids, params, noise_key(seed, ids), None) for seed, ids in seeds]

    def close(self) -> None:
        """Lets go of the model after the step in progress. Open streams raise at their next step."""

        def drop() -> None:
            if not self._closed:
                self._backbone.device.release_graphs()
                if self._started:
                    self.client().close()
                self._closed, self._started = True, None
                del self._rank, self._backbone

        self._lock.run(drop)

    def _start(self) -> _Started:
        def start() -> _Started:
            if self._closed:
                raise closed_error()
            if self._started is None:
                length = self._context.tokens
                capacity = divide_budget(self._backbone, self._group, length, self._store)
                batcher = PagedBatcher(
                    self._rank, self._backbone, capacity, length, self._store.prefix_caching
                )
                self._started = batcher, Client(Engine(batcher), self._lock, self._rank.device, self._group)
            return self._started

        return self._started or self._lock.run(start)

    def _agreed_seed(self) -> int:
        """A fresh seed, which is rank 0's on every rank."""
        seed, group = fresh_seed(), self._group
        return seed if group is None else self._lock.run(lambda: group.broadcast_int(seed))
