"""Reads the settings that only Whisper has from a generation config and a call's options."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from aotc.errors import UsageError
from aotc.runtime.io.processors import processor_class
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.params import SamplingParams, is_integer
from aotc.runtime.tasks.seq2seq.timestamps import Timestamps

OPTIONS = (
    "language", "task", "return_timestamps", "condition_on_prev_tokens", "no_speech_threshold",
    "logprob_threshold",
)  # fmt: skip
# What would change transformers' result and is not implemented, with the value that is off.
_REFUSED = {"force_unique_generate_call": False, "_detect_timestamp_from_logprob": True}


@dataclass(frozen=True)
class Silence:
    """A window is silent if `token` is likelier than `above`, and its text's mean log-probability `below`."""

    token: int
    above: float
    below: float


@dataclass(frozen=True)
class WhisperSettings:
    """How to transcribe.

    `start` follows the decoder's start token, with None for a language to detect among `languages`. `timed`
    says that the answer is made of segments with timestamps. `before_context` is None unless the text so far
    goes before each window's start token, and is then the tokens that go before that text.
    """

    params: SamplingParams
    start: list[int | None]
    languages: list[int]
    timestamps: Timestamps
    timed: bool
    before_context: list[int] | None
    silence: Silence | None


def first_timestamp(config: GenerationConfig, vocab_size: int) -> int:
    """The id of the time 0.00, which is past the vocabulary of a model with no timestamps."""
    plain = _Stated(config, {}, vocab_size).token("no_timestamps_token_id")
    return vocab_size + 1 if plain is None else plain + 1


def whisper_settings(
    config: GenerationConfig, options: Mapping[str, object], vocab_size: int, is_long: bool
) -> WhisperSettings:
    """The settings of a call with these options. `is_long` says that the sound outlasts one window."""
    stated = _Stated(config, options, vocab_size)
    for name, off in _REFUSED.items():
        if config.stated.get(name, off) != off:
            raise UsageError(f"{config.source} sets {name}, which aotc does not implement", "remove it there")
    params = _params(config, options)
    plain = stated.token("no_timestamps_token_id")
    timed = stated.flag("return_timestamps") or is_long
    if is_long and options.get("return_timestamps") is False:
        raise UsageError(
            "a recording that is longer than one window is transcribed by its timestamps",
            "leave return_timestamps out: the text has none in either case",
        )
    silence = _silence(stated, plain)
    if plain is None and timed:
        raise _lacking(config, "timestamps and long recordings")
    start = _start(stated)
    if start[-1:] == [plain] and plain is not None:
        start.pop()
    if plain is not None and not timed:
        start.append(plain)
    first = first_timestamp(config, vocab_size)
    latest_start = stated.get("max_initial_timestamp_index", "a whole number from 0 up", _is_count)
    timestamps = Timestamps(first, min(params.eos_token_id, default=first), latest_start)
    languages = sorted(stated.tokens_by_name("lang_to_id").values())
    return WhisperSettings(
        params, start, languages, timestamps, timed, _before_context(stated, params), silence
    )


class _Stated:
    """Gives a setting from the options, else from the config, once it is checked."""

    def __init__(self, config: GenerationConfig, options: Mapping[str, object], vocab_size: int) -> None:
        self.config, self._vocab_size = config, vocab_size
        self._options = {name: options[name] for name in OPTIONS if options.get(name) is not None}

    def get(self, name: str, wanted: str, accepts: Callable[[object], bool]) -> Any:
        value = self._options.get(name, self.config.stated.get(name))
        if value is None or accepts(value):
            return value
        if name in self._options:
            raise UsageError(
                f"{name} must be {wanted}, not {value!r:.80}", f"correct {name}, or leave it out"
            )
        raise UsageError(f"{name} must be {wanted}, and {self.config.source} has {value!r:.80}", "correct it")

    def is_token(self, value: object) -> bool:
        return is_integer(value) and value in range(self._vocab_size)

    def token(self, name: str) -> int | None:
        return self.get(name, f"a token id below {self._vocab_size}", self.is_token)

    def tokens_by_name(self, name: str) -> dict[str, int]:
        def accepts(value: object) -> bool:
            return isinstance(value, dict) and all(map(self.is_token, value.values()))

        found = self.get(name, f"a table of token ids below {self._vocab_size}", accepts) or {}
        return {key.strip("<|>"): token for key, token in found.items()}

    def flag(self, name: str) -> bool:
        return bool(self.get(name, "true or false", lambda value: isinstance(value, bool)))

    def text(self, name: str) -> str | None:
        return self.get(name, "a string", lambda value: isinstance(value, str)) or None

    def number(self, name: str) -> float | None:
        return self.get(name, "a number", lambda value: isinstance(value, Real) and not math.isnan(value))


def _params(config: GenerationConfig, options: Mapping[str, object]) -> SamplingParams:
    """transformers' Whisper samples only when the call asks, whatever the file says, and never with beams."""
    kept = {name: value for name, value in config.stated.items() if name not in ("do_sample", "temperature")}
    shared = {name: value for name, value in options.items() if name not in OPTIONS}
    params = replace(config, stated=kept).params(shared, beams=True)
    return replace(params, num_beams=1) if params.temperature else params


def _start(stated: _Stated) -> list[int | None]:
    language, task = stated.text("language"), stated.text("task")
    languages, tasks = stated.tokens_by_name("lang_to_id"), stated.tokens_by_name("task_to_id")
    if language is None and task is None:
        forced = _forced(stated)
        if languages and forced[:1] in ([], [None]):
            return [None, *(token for token in forced if token is not None)]
        return [token for token in forced if token is not None]
    start: list[int | None] = []
    if language is not None:
        start.append(_choose(languages, "language", _language_code(language, languages)))
    elif languages:
        start.append(None)
    if task is not None or tasks:
        start.append(_choose(tasks, "task", task or "transcribe"))
    return start


def _forced(stated: _Stated) -> list[int | None]:
    """The tokens of `forced_decoder_ids`, which older checkpoints have in place of a language and a task."""

    def accepts(pairs: object) -> bool:
        return isinstance(pairs, list) and all(
            isinstance(pair, list)
            and len(pair) == 2
            and pair[0] == place
            and (pair[1] is None or stated.is_token(pair[1]))
            for place, pair in enumerate(pairs, 1)
        )

    pairs = stated.get("forced_decoder_ids", "[place, token id] pairs for places 1, 2 and so on", accepts)
    return [token for _, token in pairs or ()]


def _language_code(language: str, languages: Mapping[str, int]) -> str:
    """`de` for `de`, `<|de|>` or `German`. Only transformers has the names."""
    name = language.strip("<|> ").lower()
    if name in languages or not languages:
        return name
    return processor_class("whisper.tokenization_whisper.TO_LANGUAGE_CODE").get(name, language)


def _choose(tokens: Mapping[str, int], setting: str, name: str) -> int:
    if name.lower() not in tokens:
        raise UsageError(
            f"this model has no {setting} {name!r}",
            f"choose from {', '.join(sorted(tokens))}" if tokens else f"leave {setting} out",
        )
    return tokens[name.lower()]


def _before_context(stated: _Stated, params: SamplingParams) -> list[int] | None:
    # As in transformers, text that was sampled at such a temperature is not trusted as context.
    if not stated.flag("condition_on_prev_tokens") or params.temperature >= 0.5:
        return None
    if (token := stated.token("prev_sot_token_id")) is not None:
        return [token]
    # Older configs name <|startofprev|> only as the last but one of the tokens to suppress.
    return list(filter(stated.is_token, params.suppress_tokens[-2:-1]))


def _silence(stated: _Stated, plain: int | None) -> Silence | None:
    above, below = stated.number("no_speech_threshold"), stated.number("logprob_threshold")
    if above is None:
        return None
    if below is None:
        raise UsageError("no_speech_threshold needs logprob_threshold", "pass logprob_threshold=-1.0 too")
    if plain is None:
        raise _lacking(stated.config, "no_speech_threshold")
    return Silence(plain - 1, above, below)


def _lacking(config: GenerationConfig, purpose: str) -> UsageError:
    return UsageError(
        f"{config.source} has no no_timestamps_token_id, which is needed for {purpose}",
        "copy generation_config.json from the Whisper model that this one was trained from",
    )


def _is_count(value: object) -> bool:
    return is_integer(value) and value >= 0
