"""Takes one caller's prompts through the engine, in turn with other threads."""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from aotc.runtime.decoder.backbone import Backbone
from aotc.runtime.decoder.capacity import Limit, store_pages
from aotc.runtime.decoder.engine import Engine
from aotc.runtime.decoder.fair_lock import FairLock
from aotc.runtime.decoder.sampling import Mode, Sampling, noise_key
from aotc.runtime.decoder.scheduler import Request
from aotc.runtime.decoder.settings import end_tokens, unapplied_rules
from aotc.runtime.inference import refuse_autocast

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
        self._end_tokens = end_tokens(rank.files)
        self._unapplied = unapplied_rules(rank.files)
        self._engine: Engine | None = None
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

    def requests(
        self,
        prompts: list[np.ndarray],
        max_new_tokens: int,
        sampling: Sampling,
        seed: int | None,
        ignore_eos: bool,
    ) -> list[Request]:
        """A request for each of `prompts`, which must be valid and within the limit."""
        most = self.limit().tokens
        if unapplied := self._unapplied:
            self._unapplied = []
            warnings.warn(
                f"generation_config.json sets {', '.join(unapplied)}, which aotc does not apply here, "
                "so its tokens may differ from those of transformers' generate",
                stacklevel=4,
            )
        ends = frozenset() if ignore_eos else self._end_tokens
        # With no seed each prompt gets its own, so that equal prompts give different samples.
        fresh = self._fresh_seed() if seed is None and sampling.mode is not Mode.GREEDY else 0
        requests = []
        for index, ids in enumerate(prompts):
            key = noise_key(fresh + index if seed is None else int(seed), ids)
            requests.append(Request(ids, min(max_new_tokens, most - len(ids)), ends, sampling, key))
        return requests

    def complete(self, requests: list[Request], max_new_tokens: int) -> None:
        """Runs `requests` to their ends."""
        engine = self._started()
        try:
            self._lock.run(lambda: engine.submit(requests))
            for request in requests:
                self._wait(engine, request, request.limit)
        finally:
            engine.abandon(requests)
        self._warn_if_cut_short(requests, max_new_tokens)

    def follow(self, request: Request, max_new_tokens: int) -> Iterator[int]:
        """Runs `request` as far as the caller reads its tokens."""
        engine = self._started()
        try:
            self._lock.run(lambda: engine.submit([request]))
            for index in range(request.limit):
                self._wait(engine, request, index + 1)
                if index == len(request.output):
                    break
                yield request.output[index]
        finally:
            engine.abandon([request])
        self._warn_if_cut_short([request], max_new_tokens)

    def _started(self) -> Engine:
        def start() -> Engine:
            if self._engine is None:
                length = self._context.tokens
                pages = self._pages or store_pages(self._backbone, self._rank.group, length, None)
                self._engine = Engine(self._rank, self._backbone, pages, length)
            return self._engine

        return self._engine or self._lock.run(start)

    def _fresh_seed(self) -> int:
        """From torch's generator, so that `torch.manual_seed` fixes it, and the same on every rank."""
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        group = self._rank.group
        return seed if group is None else self._lock.run(lambda: group.broadcast_int(seed))

    def _wait(self, engine: Engine, request: Request, count: int) -> None:
        """Runs steps until `request` has `count` tokens or is finished. Other threads' steps count too."""

        def pending() -> bool:
            return len(request.output) < count and not request.finished

        def advance() -> None:
            if pending():
                engine.advance()

        # A stream may be read under an autocast that was off when it was made.
        refuse_autocast(self._rank.device)
        while pending():
            self._lock.run(advance)

    def _warn_if_cut_short(self, requests: list[Request], max_new_tokens: int) -> None:
        for request in requests:
            if request.limit < max_new_tokens and request.end_tokens.isdisjoint(request.output[-1:]):
                length = len(request.prompt) + request.limit
                cause = (
                    "the context length" if length == self._context.tokens else "all that the KV store holds"
                )
                message = f"generation stopped after {request.limit} new tokens: {length} tokens is {cause}"
                warnings.warn(message, stacklevel=4)
                return
