"""Reads a request's tokens as text and details, on the caller's thread and not the engine's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Self

from aotc.runtime.engine.client import Reply
from aotc.runtime.engine.request import FinishReason, Inputs, Request
from aotc.runtime.io.chat.replies import Splitter
from aotc.runtime.io.completion import Completion
from aotc.runtime.io.stop_strings import StopTrimmer
from aotc.runtime.io.text_stream import TextStream
from aotc.runtime.sampling.sampler import noise_key


@dataclass(frozen=True)
class Prepared(Generic[Inputs]):
    """A checked request, and how to read its answer. That has no text if there is no `new_text`."""

    request: Request[Inputs]
    prompt_tokens: int
    new_text: Callable[[], TextStream] | None
    new_splitter: Callable[[], Splitter] | None = None

    def with_seed(self, seed: int) -> Self:
        """The same request with other random numbers."""
        request = self.request
        params, key = replace(request.params, seed=seed), noise_key(seed, request.prompt)
        return replace(self, request=replace(request, params=params, key=key))


class Reader(Generic[Inputs]):
    """Gives each token of `reply` out once. It is `done` when it has given the finish reason."""

    def __init__(self, prepared: Prepared[Inputs], reply: Reply) -> None:
        self._reply, self._params = reply, prepared.request.params
        self._prompt_tokens = prepared.prompt_tokens
        self._text = prepared.new_text() if prepared.new_text else None
        self._trimmer = StopTrimmer(self._params.stop) if self._params.stop else None
        self._splitter = prepared.new_splitter() if prepared.new_splitter else None
        self._count = 0
        self.done = False

    def has_news(self) -> bool:
        """Whether `read` has something to give, or an error to raise."""
        reply = self._reply
        return len(reply.tokens) > self._count or (reply.finish_reason is not None and not self.done)

    def read(self) -> Completion:
        """All that has come since the last call. A request's error is raised once its tokens are out."""
        reply, params, start = self._reply, self._params, self._count
        # The engine's thread writes the reason after the tokens, so it is read before them.
        reason = reply.finish_reason
        tokens = reply.tokens[start:]
        if reason is FinishReason.ERROR:
            if not tokens:
                self.done = True
                reply.raise_error()
            reason = None
        self._count += len(tokens)
        self.done = reason is not None
        report = reply.report
        has_prompt = params.prompt_logprobs is not None and not start
        part = Completion(
            self._text_of(tokens),
            tokens,
            None if reason is None else "stop" if reason is FinishReason.STOP else "length",
            self._prompt_tokens,
            report.cached_tokens,
            None if params.logprobs is None else report.logprobs[start : self._count],
            [None, *report.prompt_logprobs] if has_prompt else None,
        )
        return self._split(part, self._splitter) if self._splitter else part

    def _split(self, part: Completion, splitter: Splitter) -> Completion:
        text, reasoning, _ = splitter.feed(part.text or "")
        if not self.done:
            return replace(part, text=text, reasoning=reasoning or None)
        last = splitter.finish()
        return replace(
            part,
            text=text + last.text,
            reasoning=reasoning + last.reasoning or None,
            tool_calls=last.tool_calls,
            finish_reason="tool_calls"
            if last.tool_calls and part.finish_reason == "stop"
            else part.finish_reason,
        )

    def _text_of(self, tokens: list[int]) -> str | None:
        if self._text is None:
            return None
        if self._params.stop_token_ids:
            tokens = [token for token in tokens if token not in self._params.stop_token_ids]
        text = self._text.finish(tokens) if self.done else self._text.add(tokens)
        return self._trimmer.trim(text, self.done) if self._trimmer else text
