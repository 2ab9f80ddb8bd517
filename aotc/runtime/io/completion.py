"""What generation gives a caller who asks for details."""

from dataclasses import dataclass
from typing import Literal

from aotc.runtime.sampling.logprobs import Logprob


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. `arguments` is the JSON text of an object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Completion:
    """An answer or, in a stream, what is new of it. Only a stream's last part has a `finish_reason`.

    `text` is None if the model has no tokenizer. `cached_tokens` of the `prompt_tokens` came from the prefix
    cache. `logprobs` has an entry for each of `token_ids`. `prompt_logprobs` has one for each token of the
    prompt, of which the first is None, and comes with a stream's first part.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    prompt_tokens: int
    cached_tokens: int = 0
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
