"""Takes one caller's prompts through the engine, in turn with other threads."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from aotc.errors import Error
from aotc.runtime.closing import closed_error
from aotc.runtime.engine.backbone import Backbone
from aotc.runtime.engine.capacity import Limit, store_pages
from aotc.runtime.engine.engine import Engine
from aotc.runtime.engine.fair_lock import FairLock
from aotc.runtime.engine.scheduler import Request
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.rules import Rules
from aotc.runtime.sampling.sampler import noise_key

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


class Generation:
    """Starts the engine on first use, since a caller of `step` alone never needs its KV store."""

    def __init__(
        self, rank: "Rank", backbone: Backbone, lock: FairLock, context: Limit, kv_cache_bytes: int | None
    ) -> None:
        self._rank = rank
        self._backbone = backbone
        self._lock = lock
        self._context = context
        self._device, self._group = rank.device, rank.group
        self._engine: Engine | None = None
        self._closed = False
        self._pages = kv_cache_bytes and store_pages(backbone, rank.group, context.tokens, kv_cache_bytes)

    def limit(self) -> Limit:
        """The context length, or the size of the KV store if that is less."""
        capacity = self._started().capacity
        if capacity < self._context.tokens:
            return Limit(capacity, "that is all the KV store holds: raise kv_cache_bytes")
        return self._context

    def capture_graphs(self) -> None:
        """Captures every graph that generation can use."""
        self._lock.run(self._started().capture_graphs)

    def requests(self, prompts: list[np.ndarray], params: SamplingParams) -> list[Request]:
        """A request for each of `prompts`, which must be valid and within the limit."""
        most = self.limit().tokens
        # With no seed each prompt gets its own, so that equal prompts give different samples.
        fresh = self._fresh_seed() if params.seed is None and params.temperature else 0
        requests = []
        for index, ids in enumerate(prompts):
            key = noise_key(fresh + index if params.seed is None else params.seed, ids)
            asked = params.new_tokens(len(ids))
            limit = min(asked, most - len(ids))
            rules = Rules(params, len(ids), len(ids) + limit, ids)
            requests.append(Request(ids, asked, limit, params, rules, key))
        return requests

    def complete(self, requests: list[Request]) -> None:
        """Runs `requests` to their ends."""
        try:
            self._lock.run(lambda: self._started().submit(requests))
            for request in requests:
                self._wait(request, request.limit)
        finally:
            self._abandon(requests)
        self._warn_if_cut_short(requests)

    def follow(self, request: Request) -> Iterator[int]:
        """Runs `request` as far as the caller reads its tokens."""
        try:
            self._lock.run(lambda: self._started().submit([request]))
            for index in range(request.limit):
                self._wait(request, index + 1)
                if index == len(request.output):
                    break
                yield request.output[index]
        finally:
            self._abandon([request])
        self._warn_if_cut_short([request])

    def close(self) -> None:
        """Lets go of the model after the step in progress. Open streams raise at their next step."""

        def drop() -> None:
            if not self._closed:
                self._backbone.device.release_graphs()
                self._closed, self._engine = True, None
                del self._rank, self._backbone

        self._lock.run(drop)

    def _abandon(self, requests: list[Request]) -> None:
        if engine := self._engine:
            engine.abandon(requests)

    def _started(self) -> Engine:
        def start() -> Engine:
            if self._closed:
                raise closed_error()
            if self._engine is None:
                length = self._context.tokens
                pages = self._pages or store_pages(self._backbone, self._group, length, None)
                self._engine = Engine(self._rank, self._backbone, pages, length)
            return self._engine

        return self._engine or self._lock.run(start)

    def _fresh_seed(self) -> int:
        """From torch's generator, so that `torch.manual_seed` fixes it, and the same on every rank."""
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        group = self._group
        return seed if group is None else self._lock.run(lambda: group.broadcast_int(seed))

    def _wait(self, request: Request, count: int) -> None:
        """Runs steps until `request` has `count` tokens or is finished. Other threads' steps count too."""

        def pending() -> bool:
            return len(request.output) < count and not request.finished

        def advance() -> None:
            if pending():
                self._started().advance()

        # A stream may be read under an autocast that was off when it was made.
        refuse_autocast(self._device)
        while pending():
            self._lock.run(advance)
        if request.error is not None and len(request.output) < count:
            raise Error(request.error.message, request.error.hint)

    def _warn_if_cut_short(self, requests: list[Request]) -> None:
        for request in requests:
            if request.limit < request.asked and not request.ended:
                length = len(request.prompt) + request.limit
                cause = (
                    "the context length" if length == self._context.tokens else "all that the KV store holds"
                )
                message = f"generation stopped after {request.limit} new tokens: {length} tokens is {cause}"
                warnings.warn(message, stacklevel=4)
                return
