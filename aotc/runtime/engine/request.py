"""What a caller asks of an engine, what the engine keeps of it, and what comes back."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

import numpy as np

from aotc.errors import Error
from aotc.runtime.io.stop_strings import StopWatcher
from aotc.runtime.io.text_stream import TextStream
from aotc.runtime.sampling.grammar import Grammar, Matcher
from aotc.runtime.sampling.logprobs import Logprob
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.rules import Ids, Rules
from aotc.runtime.sampling.sampler import Mode, NoiseKey

# What a family's model reads besides the prompt's tokens: images, or an encoder's output.
Inputs = TypeVar("Inputs")


@dataclass(frozen=True, eq=False)
class Request(Generic[Inputs]):
    """A prompt of valid token ids, and how to continue it. `key` fixes the random numbers of sampling.

    The `encoder_` rules look at `encoder_ids`, or at the prompt if the model has no encoder. A request with
    stop strings has `new_text`, which gives what turns its tokens into text.
    """

    prompt: np.ndarray
    params: SamplingParams
    key: NoiseKey
    inputs: Inputs
    encoder_ids: Ids | None = None
    grammar: Grammar | None = None
    new_text: Callable[[], TextStream] | None = None


class FinishReason(Enum):
    """Why a request gets no more tokens."""

    STOP = "its last token is an end token, or completes a stop string or its grammar"
    LENGTH = "it has as many tokens as it asked for"
    CONTEXT = "it asked for more, but the engine holds no longer sequence"
    ERROR = "no token could be chosen"


# Not frozen, which would triple the time to make one for each token.
@dataclass(slots=True)
class Update:
    """The new tokens of the request `id`. Its last update has a `finish_reason`, and maybe an `error`."""

    id: int
    tokens: Sequence[int]
    finish_reason: FinishReason | None
    error: Error | None


@dataclass(slots=True)
class Report:
    """What a batcher learns of a request besides its tokens. It is written before those that it goes with.

    `prompt_logprobs` starts with the prompt's second token.
    """

    cached_tokens: int = 0
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)


class RequestState(Generic[Inputs]):
    """A request within an engine, which alone changes it. `output` grows to `limit` tokens at most.

    One that `is_watched` may end for more than its last token and its length, which `watch` decides.
    """

    def __init__(
        self, id: int, request: Request[Inputs], max_length: int | None, report: Report | None = None
    ) -> None:
        prompt, params = request.prompt, request.params
        asked = params.new_tokens(len(prompt))
        self.id, self.request, self.report = id, request, report or Report()
        self.limit = asked if max_length is None else max(min(asked, max_length - len(prompt)), 0)
        self.reason_at_limit = FinishReason.CONTEXT if self.limit < asked else FinishReason.LENGTH
        # A prompt is computed for a token, so one that is only to be scored gets a token that is dropped.
        self._only_scores = not self.limit and params.prompt_logprobs is not None
        self.limit = 1 if self._only_scores else self.limit
        source = prompt if request.encoder_ids is None else request.encoder_ids
        self.rules = Rules(params, len(prompt), len(prompt) + self.limit, source)
        self.output = array("q")
        self.finished = False
        self._end_tokens = params.eos_token_id
        needs_logits = self.rules or request.grammar or params.logprobs is not None
        self.mode = Mode.RULED if needs_logits else Mode.of(params)
        self.is_watched = bool(self._only_scores or request.grammar or params.stop)
        self.rewatch()

    @property
    def unscored(self) -> range:
        """The positions of the prompt whose logits are still needed for its log-probabilities."""
        if self.request.params.prompt_logprobs is None:
            return range(0)
        return range(len(self.report.prompt_logprobs), len(self.request.prompt) - 1)

    def finish_reason(self, count: int, last: int) -> FinishReason | None:
        """Why an output of `count` tokens that ends in `last` is complete, if it is."""
        if last in self._end_tokens:
            return FinishReason.STOP
        return self.reason_at_limit if count >= self.limit else None

    def watch(self, update: Update) -> Update:
        """`update`, made the last one if its tokens complete the grammar or a stop string."""
        if self._only_scores and update.error is None:
            return Update(self.id, (), self.reason_at_limit, None)
        if self.matcher and self.matcher.completes(update.tokens):
            if error := self.matcher.error():
                return Update(self.id, (), FinishReason.ERROR, error)
            update.finish_reason = FinishReason.STOP
        if self._stops and self._stops.completes(update.tokens):
            update.finish_reason = FinishReason.STOP
        return update

    def rewatch(self) -> None:
        """Goes over the output afresh, as an interrupted step may have shown `watch` a token that is lost."""
        request, ends = self.request, self._end_tokens
        self.matcher = Matcher(request.grammar, ends) if request.grammar else None
        self._stops = StopWatcher(request.new_text(), request.params.stop) if request.new_text else None
        for token in self.output if self.is_watched else ():
            self.watch(Update(self.id, (token,), None, None))

    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        return np.concatenate([self.request.prompt, np.frombuffer(self.output, dtype=np.int64)])
