"""The settings of one generation, and what each of them may be."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, TypeGuard

from aotc.errors import UsageError
from aotc.runtime.sampling.schemas import LONGEST_PATTERN, schema_text

DEFAULT_NEW_TOKENS = 128
_MOST_LOGPROBS = 20
_LARGEST_CHANGE = 1e20  # of a score. Past this the token no longer changes, but float32 may overflow
_MOST_STOPS, _LONGEST_STOP = 64, 1024
Tokens: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen. A field means what it does in transformers or OpenAI's API. Its default is off.

    There is no `do_sample`: a `temperature` of 0 is greedy. A setting of one token or several is a tuple.
    `eos_token_id` includes the `stop_token_ids`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    eos_token_id: Tokens = ()
    stop_token_ids: Tokens = ()
    stop: tuple[str, ...] = ()

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[Tokens, ...] = ()
    sequence_bias: tuple[tuple[Tokens, float], ...] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    exponential_decay_length_penalty: tuple[int, float] | None = None
    remove_invalid_values: bool = False

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    def new_tokens(self, prompt_length: int) -> int:
        """The most tokens that may follow a prompt of this length."""
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is None:
            return DEFAULT_NEW_TOKENS
        if prompt_length >= self.max_length:
            raise UsageError(
                f"the prompt has {prompt_length} tokens, and max_length, which counts them too, "
                f"is {self.max_length}",
                "pass max_new_tokens, which overrides the model's max_length",
            )
        return self.max_length - prompt_length


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is a whole number, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_token(value: object) -> bool:
    return is_integer(value) and abs(int(value)) < 1 << 31


def _is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is finite, or the -inf that bans a token."""
    try:
        return isinstance(value, Real) and not isinstance(value, bool) and float(value) < math.inf
    except OverflowError:
        return False


def _is_list(value: object, each: Callable[[object], bool]) -> TypeGuard[Sequence[object]]:
    return isinstance(value, list | tuple) and all(map(each, value))


def _is_word(value: object) -> bool:
    return _is_list(value, _is_token) and len(value) > 0


def _is_pair(value: object, first: Callable[[object], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and first(value[0]) and _is_number(value[1])


def _is_text(value: object, longest: int) -> TypeGuard[str]:
    """Whether `value` is a string that is not too long, and has no half of a surrogate pair."""
    return (
        isinstance(value, str) and len(value) <= longest and value.encode(errors="ignore").decode() == value
    )


def _is_stops(value: object) -> bool:
    stops = [value] if isinstance(value, str) else value
    return _is_list(stops, lambda v: _is_text(v, _LONGEST_STOP) and v != "") and len(stops) <= _MOST_STOPS


def _is_biases(value: object) -> bool:
    """The keys of a JSON object are strings."""
    return isinstance(value, Mapping) and all(
        (_is_token(token) or (_is_text(token, 9) and token.isdecimal())) and _is_number(bias)
        for token, bias in value.items()
    )


def _change(value: float) -> float:
    return float(value) if value == -math.inf else float(min(max(value, -_LARGEST_CHANGE), _LARGEST_CHANGE))


def within_scale(factor: float) -> float:
    """A factor or divisor of scores. Past these bounds the token no longer changes, but float32 overflows."""
    return float(min(max(factor, 1 / _LARGEST_CHANGE), _LARGEST_CHANGE))


def _tokens(value: int | Sequence[int]) -> Tokens:
    return tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)


class Kind(NamedTuple):
    """The values that a setting takes: in words, as a test, and how one is held in `SamplingParams`."""

    wanted: str
    accepts: Callable[[object], bool]
    held: Callable[[Any], object]


_COUNT = Kind("a whole number from 0 up", lambda v: is_integer(v) and v >= 0, int)
_POSITIVE_COUNT = Kind("a whole number above 0", lambda v: is_integer(v) and v > 0, int)
_PENALTY = Kind("a number above 0", lambda v: _is_number(v) and v > 0, within_scale)
_FINITE = Kind("a number", lambda v: _is_number(v) and v > -math.inf, _change)
_LOGPROBS = Kind(
    f"a whole number from 0 to {_MOST_LOGPROBS}", lambda v: is_integer(v) and 0 <= v <= _MOST_LOGPROBS, int
)
_FLAG = Kind("true or false", lambda v: v in (True, False), bool)
_TOKENS = Kind("a token id or a list of them", lambda v: _is_token(v) or _is_list(v, _is_token), _tokens)

# The settings that name tokens. As an option, None turns one of these off.
TOKEN_KINDS = {
    "eos_token_id": _TOKENS,
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "forced_bos_token_id": _TOKENS,
    "forced_eos_token_id": _TOKENS,
    "bad_words_ids": Kind(
        "a list of lists of token ids", lambda v: _is_list(v, _is_word), lambda v: tuple(map(_tokens, v))
    ),
    "sequence_bias": Kind(
        "a list of [token ids, bias] pairs",
        lambda v: _is_list(v, lambda pair: _is_pair(pair, _is_word)),
        lambda v: tuple({_tokens(word): _change(bias) for word, bias in v}.items()),
    ),
    "exponential_decay_length_penalty": Kind(
        "a pair [start, factor]", lambda v: _is_pair(v, is_integer), lambda v: (int(v[0]), float(v[1]))
    ),
}
# The settings that only a call gives. transformers would not act on them in a model's files.
CALL_KINDS = {
    "seed": Kind("a whole number", is_integer, int),
    "ignore_eos": _FLAG,
    "stop_token_ids": _TOKENS,
    "stop": Kind(
        f"a string of 1 to {_LONGEST_STOP} characters, or a list of up to {_MOST_STOPS} of them",
        _is_stops,
        lambda v: (v,) if isinstance(v, str) else tuple(v),
    ),
    "logprobs": _LOGPROBS,
    "prompt_logprobs": _LOGPROBS,
    "json_schema": Kind("a dict or its JSON", lambda v: isinstance(v, Mapping | str), schema_text),
    "regex": Kind(
        f"a string of up to {LONGEST_PATTERN} characters", lambda v: _is_text(v, LONGEST_PATTERN), str
    ),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "logit_bias": Kind(
        "a dict from token ids to numbers",
        _is_biases,
        lambda v: tuple({int(token): _change(bias) for token, bias in v.items()}.items()),
    ),
}
KINDS = {
    "do_sample": _FLAG,
    "temperature": Kind("a number from 0 up", lambda v: _is_number(v) and v >= 0, float),
    "top_k": _COUNT,
    "top_p": Kind("above 0 and at most 1", lambda v: _is_number(v) and 0 < v <= 1, float),
    "min_p": Kind("from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1, float),
    "max_new_tokens": _COUNT,
    "max_length": _POSITIVE_COUNT,
    "min_new_tokens": _COUNT,
    "min_length": _COUNT,
    "repetition_penalty": _PENALTY,
    "encoder_repetition_penalty": _PENALTY,
    "no_repeat_ngram_size": _COUNT,
    "encoder_no_repeat_ngram_size": _COUNT,
    "remove_invalid_values": _FLAG,
    "num_beams": _POSITIVE_COUNT,
    "length_penalty": _FINITE,
    "early_stopping": Kind(
        'true, false or "never"', lambda v: isinstance(v, bool) or v == "never", lambda v: v
    ),
    "renormalize_logits": _FLAG,
    **TOKEN_KINDS,
    **CALL_KINDS,
}
