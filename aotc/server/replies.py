"""Gathers the choices of a chat or a text completion into one answer, or into the events of a stream."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Protocol

from aotc.runtime.engine.driver import Feed
from aotc.runtime.io.completion import Completion
from aotc.server.endpoints import Answer, event, json_response, to_json
from aotc.server.generation import Generation
from aotc.server.options import Delivery
from aotc.server.visits import Visit


class Choice(Protocol):
    """Writes the answer of one sequence in the form of its route."""

    def whole(self, answer: Completion) -> Mapping[str, object]:
        """The choice of an answer that is not streamed."""

    def chunks(self, part: Completion) -> list[str]:
        """The choice of each event that tells of the next part of an answer, as JSON."""


async def reply(
    generation: Generation,
    feeds: Sequence[Feed],
    choices: Sequence[Choice],
    head: Mapping[str, object],
    delivery: Delivery,
    visit: Visit,
) -> Answer:
    """The answer to a request whose sequences have started. `head` has what every event repeats."""
    tally = _Tally(generation, feeds, delivery.choices, visit)
    if delivery.stream:
        return _events(generation, feeds, choices, head, delivery.include_usage, tally)
    answers = [tally.count(index, await feed.whole()) for index, feed in enumerate(feeds)]

    def write() -> Answer:
        written = [choice.whole(answer) for choice, answer in zip(choices, answers, strict=True)]
        return json_response({**head, "choices": written, "usage": tally.usage()})

    # The logprobs of a long text take seconds to write.
    return await asyncio.to_thread(write) if answers[0].logprobs or answers[0].prompt_logprobs else write()


class _Tally:
    """Counts a request's tokens, and times its sequences. A prompt counts once, whatever its choices."""

    def __init__(self, generation: Generation, feeds: Sequence[Feed], choices: int, visit: Visit) -> None:
        self._metrics, self._feeds, self._choices, self._visit = generation.metrics, feeds, choices, visit
        self._counts = [0 for _ in feeds]

        @visit.cleanup.callback
        def count_unread_too() -> None:
            visit.new_tokens = sum(len(feed.reply.tokens) for feed in feeds)

    def count(self, index: int, part: Completion) -> Completion:
        visit, feed = self._visit, self._feeds[index]
        if not self._counts[index]:
            if index % self._choices == 0:
                visit.cached_tokens += part.cached_tokens
            if part.token_ids:
                self._metrics.first_token.observe((feed.first_token_at or time.monotonic()) - visit.arrived)
        self._counts[index] += len(part.token_ids)
        visit.new_tokens += len(part.token_ids)
        if part.finish_reason and self._counts[index] > 1 and feed.first_token_at and feed.last_token_at:
            seconds = feed.last_token_at - feed.first_token_at
            self._metrics.between_tokens.observe(seconds / (self._counts[index] - 1))
        return part

    def usage(self) -> Mapping[str, object]:
        visit = self._visit
        return {
            "prompt_tokens": visit.prompt_tokens,
            "completion_tokens": visit.new_tokens,
            "total_tokens": visit.prompt_tokens + visit.new_tokens,
            "prompt_tokens_details": {"cached_tokens": visit.cached_tokens},
        }


async def _events(
    generation: Generation,
    feeds: Sequence[Feed],
    choices: Sequence[Choice],
    head: Mapping[str, object],
    include_usage: bool,
    tally: _Tally,
) -> AsyncGenerator[str, None]:
    before = f'data: {to_json(head)[:-1]},"choices":['
    after = '],"usage":null}\n\n' if include_usage else "]}\n\n"
    unfinished = len(feeds)
    async with aclosing(_parts(feeds)) as batches:
        async for parts in batches:
            text = ""
            for index, part in parts:
                unfinished -= part.finish_reason is not None
                for chunk in choices[index].chunks(tally.count(index, part)):
                    text += before + chunk + after
            if not unfinished:
                usage = event({**head, "choices": [], "usage": tally.usage()}) if include_usage else ""
                yield f"{text}{usage}data: [DONE]\n\n"
                return
            if text:
                yield text
            if pause := generation.pause():
                await asyncio.sleep(pause)


async def _parts(feeds: Sequence[Feed]) -> AsyncGenerator[list[tuple[int, Completion]], None]:
    """Yields whatever has come for any of the feeds, with the index of each."""
    if len(feeds) == 1:
        async for part in feeds[0]:
            yield [(0, part)]
        return
    readers = list(map(aiter, feeds))
    waits = {asyncio.ensure_future(anext(reader)): index for index, reader in enumerate(readers)}
    try:
        while waits:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            parts = [(waits.pop(wait), wait.result()) for wait in list(waits) if wait.done()]
            for index, part in parts:
                if part.finish_reason is None:
                    waits[asyncio.ensure_future(anext(readers[index]))] = index
            yield parts
    finally:
        for wait in waits:
            # Asking for the exception keeps asyncio from logging it.
            if not wait.cancel() and not wait.cancelled():
                wait.exception()
