"""What a caller asks of an engine, what the engine keeps of it, and what comes back."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

import numpy as np

from aotc.errors import Error
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.rules import Ids, Rules
from aotc.runtime.sampling.sampler import NoiseKey

# What a family's model reads besides the prompt's tokens: images, or an encoder's output.
Inputs = TypeVar("Inputs")


@dataclass(frozen=True, eq=False)
class Request(Generic[Inputs]):
    """A prompt of valid token ids, and how to continue it. `key` fixes the random numbers of sampling.

    The `encoder_` rules look at `encoder_ids`, or at the prompt if the model has no encoder.
    """

    prompt: np.ndarray
    params: SamplingParams
    key: NoiseKey
    inputs: Inputs
    encoder_ids: Ids | None = None


class FinishReason(Enum):
    """Why a request gets no more tokens."""

    STOP = "its last token is an end token"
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


class RequestState(Generic[Inputs]):
    """A request within an engine, which alone changes it. `output` grows to `limit` tokens at most."""

    def __init__(self, id: int, request: Request[Inputs], max_length: int | None) -> None:
        prompt, params = request.prompt, request.params
        asked = params.new_tokens(len(prompt))
        self.id, self.request = id, request
        self.limit = asked if max_length is None else max(min(asked, max_length - len(prompt)), 0)
        self.reason_at_limit = FinishReason.CONTEXT if self.limit < asked else FinishReason.LENGTH
        source = prompt if request.encoder_ids is None else request.encoder_ids
        self.rules = Rules(params, len(prompt), len(prompt) + self.limit, source)
        self.output = array("q")
        self.finished = False
        self._end_tokens = params.eos_token_id

    def finish_reason(self, count: int, last: int) -> FinishReason | None:
        """Why an output of `count` tokens that ends in `last` is complete, if it is."""
        if last in self._end_tokens:
            return FinishReason.STOP
        return self.reason_at_limit if count >= self.limit else None

    def tokens(self) -> np.ndarray:
        """The prompt and the output so far."""
        return np.concatenate([self.request.prompt, np.frombuffer(self.output, dtype=np.int64)])
