"""Puts the prompts of requests into a model's engine, within the server's limits."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from aotc.runtime.engine.driver import Driver, Feed
from aotc.server import limits
from aotc.server.endpoints import check_queue
from aotc.server.metrics import Metrics
from aotc.server.prompts import Prompts, check_lengths, prepare, seeded
from aotc.server.ranks import Leader, Note, Ticket
from aotc.server.refusals import check_limit
from aotc.server.settings import Settings
from aotc.server.tokens import TokenTexts
from aotc.server.visits import Visit

_PREPARING_THREADS = 8
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the second choice of one seed is not the first of the next
# The engine's thread needs the GIL too. With many streams, each therefore pauses after a write, and then
# sends all that has gathered. That holds the writes of them all to about 6,000 a second.
_PAUSE_PER_STREAM = 160e-6
_LEAST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


class Generation:
    """A model that generates text, as its routes use it. `on_failure` is told when its engine dies."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        metrics: Metrics,
        on_failure: Callable[[BaseException], None],
        leader: Leader | None,
    ) -> None:
        model.encode("a")  # A missing tokenizer should stop the server, and not each request.
        self.model, self.name, self.metrics = model, settings.name, metrics
        self.tokens = TokenTexts(model.token_bytes)
        self.takes_images = hasattr(model, "image_features")
        # An encoder-decoder has none, and stops where its own settings say.
        self.context: int | None = getattr(model, "max_model_len", None)
        stated = self.context or model.max_length
        self._most_tokens = None if stated else limits.UNSTATED_LENGTH
        longest = stated or limits.UNSTATED_LENGTH
        self._most_characters = max(longest * limits.CHARACTERS_PER_TOKEN, limits.LEAST_CHARACTERS)
        self._leader, self._max_queue = leader, settings.max_queue
        self._driver = Driver(model.client(), leader.announce if leader else None, on_failure)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, "aotc-prepare")
        self._preparing = 0
        metrics.queue.set_function(self._unfinished)
        if hasattr(model, "usage"):
            metrics.watch_store(model.usage)

    def check_text(self, text: object, param: str) -> None:
        """Refuses a prompt or a chat that is far too long to be worth tokenizing."""
        check_limit(len(str(text)), self._most_characters, "characters in one prompt", param)

    async def start(
        self, prompts: Prompts, choices: int, visit: Visit
    ) -> tuple[list[Feed], list[np.ndarray]]:
        """The feeds of each prompt's choices in turn, and each prompt's ids. They end when `visit` does."""
        wanted = len(prompts.items) * choices
        check_limit(wanted, limits.SEQUENCES, "sequences, which is its prompts times n", "prompt")
        if self._most_tokens:
            await asyncio.to_thread(check_lengths, self.model, prompts, self._most_tokens)
        check_queue(self._unfinished(), wanted, self._max_queue)
        given = prompts.options.get("seed")
        seed = given if isinstance(given, int) else secrets.randbits(62)
        ticket, work = Ticket(), partial(prepare, self.model)
        if self._leader:
            # With a seed, preparing needs no agreement among the ranks.
            prompts = replace(prompts, options={**prompts.options, "seed": seed})
            work = partial(self._leader.prepare, ticket)
        self._preparing += wanted
        try:
            prepared = await asyncio.get_running_loop().run_in_executor(self._threads, work, prompts)
        finally:
            self._preparing -= wanted
        ids = [each.request.prompt for each in prepared]
        if isinstance(top := prompts.options.get("prompt_logprobs"), int):
            count = sum(map(len, ids)) * choices * (top + 1)
            check_limit(count, limits.PROMPT_LOGPROBS, "logprobs of prompts to give", "logprobs")
        visit.prompt_tokens = sum(each.prompt_tokens for each in prepared)
        feeds = []
        for index in range(wanted):
            place, choice = divmod(index, choices)
            # A caller's seed gives a prompt the same choices wherever it stands in a list.
            offset = index if given is None else choice
            note = Note(ticket, place, (seed + offset * _SEED_STRIDE) % (1 << 63) if offset else None)
            feeds.append(self._driver.submit(seeded(prepared[place], note.seed), note))
            visit.cleanup.callback(feeds[-1].abort)
        return feeds, ids

    def pause(self) -> float:
        """The seconds that a stream waits after a write."""
        seconds = len(self._driver) * _PAUSE_PER_STREAM
        return min(seconds, _LONGEST_PAUSE) if seconds > _LEAST_PAUSE else 0

    def close(self) -> None:
        """Waits for the work in progress, and starts no more."""
        self._threads.shutdown(cancel_futures=True)
        self._driver.close()

    def _unfinished(self) -> int:
        return len(self._driver) + self._preparing
