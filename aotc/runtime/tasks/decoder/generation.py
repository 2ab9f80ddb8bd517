"""Puts a decoder behind an engine: starts it when it is first needed, and makes its requests."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from aotc.runtime.closing import closed_error
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import Limit, store_pages
from aotc.runtime.engine.client import Client
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.image_embeddings import PromptImages
from aotc.runtime.engine.paged import PagedBatcher
from aotc.runtime.engine.request import Request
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
        self, rank: "Rank", backbone: Backbone, lock: FairLock, context: Limit, kv_cache_bytes: int | None
    ) -> None:
        self._rank = rank
        self._backbone = backbone
        self._lock = lock
        self._context = context
        self._group = rank.group
        self._started: _Started | None = None
        self._closed = False
        self._pages = kv_cache_bytes and store_pages(backbone, rank.group, context.tokens, kv_cache_bytes)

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
                pages = self._pages or store_pages(self._backbone, self._group, length, None)
                batcher = PagedBatcher(self._rank, self._backbone, pages, length)
                self._started = batcher, Client(Engine(batcher), self._lock, self._rank.device, self._group)
            return self._started

        return self._started or self._lock.run(start)

    def _agreed_seed(self) -> int:
        """A fresh seed, which is rank 0's on every rank."""
        seed, group = fresh_seed(), self._group
        return seed if group is None else self._lock.run(lambda: group.broadcast_int(seed))
