"""Reads a model's generation config, and joins it with a call's options into `SamplingParams`."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from aotc.errors import UsageError
from aotc.runtime.sampling.params import CALL_KINDS, KINDS, TOKEN_KINDS, SamplingParams, Tokens, within_scale

if TYPE_CHECKING:
    from aotc.hf.files import ModelFiles

_FILE = "generation_config.json"
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
_FILTERS = ("top_k", "top_p", "min_p")
_ONE_ANSWER_ONLY = ("stop", "logprobs", "json_schema", "regex")  # beams would each need their own
_SCALARS = {int, float, bool, type(None)}
_MOST_REMEMBERED = 64

# What would change transformers' result and is not implemented, with the value besides None that is off.
_REFUSED = {
    "num_return_sequences": 1, "guidance_scale": 1, "token_healing": False, "stop_strings": [],
    "force_words_ids": None, "constraints": None, "dola_layers": None, "watermarking_config": None,
    "max_time": None,
}  # fmt: skip
_REFUSED_WHEN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_REFUSED_WHEN_GREEDY = {"penalty_alpha": 0}
_REFUSED_WITH_BEAMS = {"num_beam_groups": 1}
UNIMPLEMENTED = (
    *_REFUSED, *_REFUSED_WHEN_SAMPLING, *_REFUSED_WHEN_GREEDY, *_REFUSED_WITH_BEAMS, "cache_implementation",
)  # fmt: skip


@dataclass(frozen=True)
class GenerationConfig:
    """What a model's files state about generation, unchecked, and the file that states it."""

    stated: Mapping[str, object] = field(default_factory=dict)
    source: str = _FILE
    _recent: dict[object, SamplingParams] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def read(cls, files: "ModelFiles | None") -> "GenerationConfig":
        """generation_config.json or, as in transformers, config.json if there is none.

        Special tokens that the first leaves out come from the second.
        """
        if files is None:
            return cls()
        in_config = _settings_in(files.config)
        found = files.json(_FILE)
        if found is None:
            stated = in_config
        else:
            stated = {name: in_config[name] for name in _SPECIAL_TOKENS if name in in_config} | _given(found)
        is_legacy = found is None or found.get("_from_model_config")
        if is_legacy and stated.get("force_bos_token_to_be_generated") and "bos_token_id" in stated:
            stated["forced_bos_token_id"] = stated["bos_token_id"]
        return cls(stated, f"the {'config.json' if found is None else _FILE} of {files.name}")

    def params(self, options: Mapping[str, object], *, beams: bool = False) -> SamplingParams:
        """The settings of a call with these options. `beams` says that the caller can search with beams."""
        # Joining them adds about 0.1 ms to a first token, and most programs repeat their options.
        kinds = tuple(map(type, options.values()))
        if not _SCALARS.issuperset(kinds):
            return self._joined(options, beams)
        # The types count because 1, 1.0 and True are equal, but not equally valid.
        key = (beams, kinds, *options.items())
        if (params := self._recent.get(key)) is None:
            if len(self._recent) >= _MOST_REMEMBERED:
                self._recent.clear()
            params = self._recent[key] = self._joined(options, beams)
        return params

    def end_tokens(self) -> Tokens:
        """The end tokens that the files state, if they are valid."""
        stated, kind = self.stated.get("eos_token_id"), KINDS["eos_token_id"]
        return cast(Tokens, kind.held(stated)) if kind.accepts(stated) else ()

    def _joined(self, options: Mapping[str, object], beams: bool) -> SamplingParams:
        check_names(options)
        given = {
            name: value
            for name, value in options.items()
            if value is not None or name in TOKEN_KINDS or name in UNIMPLEMENTED
        }
        merged = _given({**self._left_by(given), **given})

        unused = () if _asks_to_sample(merged, given) else ("temperature", *_FILTERS)
        # A file's sampling settings may be anything where they are not used. An option is always checked.
        values: dict[str, Any] = {
            name: self._checked(name, value, name in given)
            for name, value in merged.items()
            if name in KINDS and (name in given or name not in unused)
        }
        values.pop("do_sample", None)
        if values.pop("ignore_eos", False):
            values |= {"eos_token_id": (), "forced_eos_token_id": ()}
        values["eos_token_id"] = values.get("eos_token_id", ()) + values.get("stop_token_ids", ())
        if values.keys() >= {"json_schema", "regex"}:
            raise UsageError("both json_schema and regex are given", "pass one of them")
        if values.keys() & {"json_schema", "regex"}:
            # An answer that runs out of tokens must not seem complete.
            values["forced_eos_token_id"] = ()
        temperature = 0.0 if unused else values.get("temperature", 1.0)
        if temperature:
            values["temperature"] = within_scale(temperature)
        else:
            values |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        params = SamplingParams(**values)
        self._refuse_unimplemented(merged, given, params, beams)
        return params

    def _left_by(self, given: Mapping[str, object]) -> dict[str, object]:
        """The stated settings, less those that would win over an option under another name."""
        rivals = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
        dropped = {*CALL_KINDS, *(rivals[name] for name in given if name in rivals)}
        if given.get("temperature") == 0:
            dropped.add("num_beams")
        if self.stated.get("temperature") == 0 and given.keys() & {"do_sample", *_FILTERS}:
            dropped.add("temperature")
        return {name: value for name, value in self.stated.items() if name not in dropped}

    def _checked(self, name: str, value: object, is_option: bool) -> object:
        kind = KINDS[name]
        if kind.accepts(value):
            return kind.held(value)
        if is_option:
            raise UsageError(
                f"{name} must be {kind.wanted}, not {value!r:.80}", f"correct {name}, or leave it out"
            )
        raise UsageError(
            f"{name} must be {kind.wanted}, and {self.source} has {value!r:.80}",
            f"correct it there, or override it with the option {name}",
        )

    def _refuse_unimplemented(
        self, merged: Mapping[str, object], given: Mapping[str, object], params: SamplingParams, beams: bool
    ) -> None:
        def refusal(name: str, value: object, off: int | None = None, where: str = "") -> UsageError:
            return UsageError(
                f"{'the call' if name in given else self.source} sets {name} to {value!r:.80}, "
                f"which aotc does not implement{where}",
                f"to go without it, pass {name}={off}, or --set {name}={off} to aotc run",
            )

        if params.num_beams > 1 and not beams:
            raise refusal("num_beams", params.num_beams, 1, " for this kind of model or call")
        for name in _ONE_ANSWER_ONLY if params.num_beams > 1 else ():
            if getattr(params, name) not in (None, ()):
                raise UsageError(f"{name} cannot be used in a search with beams", "pass num_beams=1")
        refused: dict[str, object] = dict(_REFUSED)
        if params.temperature:
            refused |= _REFUSED_WHEN_SAMPLING
        if params.num_beams > 1:
            refused |= _REFUSED_WITH_BEAMS
        elif not params.temperature:
            refused |= _REFUSED_WHEN_GREEDY
        for name, off in refused.items():
            if name in merged and merged[name] != off:
                raise refusal(name, merged[name])
        if merged.get("cache_implementation") == "quantized":
            raise refusal("cache_implementation", "quantized")


def _asks_to_sample(merged: Mapping[str, object], given: Mapping[str, object]) -> bool:
    """Whether tokens are sampled. A call says so by `do_sample`, or by any setting of sampling."""
    if given.get("temperature") == 0:
        return False
    if "do_sample" not in given and given.keys() & {"temperature", *_FILTERS}:
        return True
    return bool(merged.get("do_sample"))


def _given(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}


def _settings_in(config: Mapping[str, object]) -> dict[str, object]:
    """The settings of a model's config, over those of the part of it that makes text."""
    parts = (config.get(name) for name in ("decoder", "generator", "text_config"))
    inner = next((part for part in parts if part and isinstance(part, dict)), {})
    return _given(inner) | _given(config)


def check_names(options: Iterable[str]) -> None:
    """Refuses an option that is no setting of generation."""
    for name in options:
        if name not in KINDS and name not in UNIMPLEMENTED:
            near = difflib.get_close_matches(name, KINDS, 1)
            raise UsageError(
                f"there is no option {name!r} of generation",
                f"did you mean {near[0]}?" if near else f"use any of {', '.join(KINDS)}",
            )
