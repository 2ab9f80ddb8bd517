"""Reduces a transformers config to the fields that can change a graph, and compares two of them."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

IGNORED = frozenset({
    "_attn_implementation_autoset", "_commit_hash", "_name_or_path", "bos_token_id", "dtype", "eos_token_id",
    "gradient_checkpointing", "initializer_range", "label2id", "task_specific_params", "torch_dtype",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache",
})  # fmt: skip
# Older configs hold settings of generation. `top_k` and `temperature` are not here: a layer may read those.
_GENERATION = frozenset({
    "bad_words_ids", "begin_suppress_tokens", "diversity_penalty", "do_sample", "early_stopping",
    "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "forced_bos_token_id",
    "forced_decoder_ids", "forced_eos_token_id", "length_penalty", "min_length",
    "no_repeat_ngram_size", "num_beam_groups", "num_beams", "num_return_sequences", "remove_invalid_values",
    "repetition_penalty", "suppress_tokens", "top_p", "typical_p",
})  # fmt: skip
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class _Absent:
    def __repr__(self) -> str:
        return "not set"


# Not the same as null: a missing `sliding_window` takes the model's default, and a null one turns it off.
ABSENT = _Absent()


class ConfigChange(NamedTuple):
    """A field, by its dotted name, and its two values. Either may be ABSENT."""

    field: str
    recorded: object
    wanted: object


def significant(config: dict[str, Any]) -> dict[str, Any]:
    """`config` less the fields that cannot change the graph, in a form that is equal for equal values."""
    # CLIP and BART's classifier pool at the end token, so only a generator's graph is known not to hold it.
    names = config.get("architectures")
    generates = not isinstance(names, list) or any(str(name).endswith(_GENERATORS) for name in names)
    return _reduce(config, IGNORED if generates else IGNORED - {"eos_token_id"})


def changes(recorded: object, wanted: object, path: str = "") -> Iterator[ConfigChange]:
    """Each field that differs."""
    if isinstance(recorded, dict) and isinstance(wanted, dict):
        for name in sorted({*recorded, *wanted}):
            inner = f"{path}.{name}" if path else name
            yield from changes(recorded.get(name, ABSENT), wanted.get(name, ABSENT), inner)
    elif recorded != wanted:
        yield ConfigChange(path, recorded, wanted)


def config_changes(
    given: dict[str, Any], saved: dict[str, Any], wanted: dict[str, Any]
) -> list[ConfigChange]:
    """How `wanted` differs from the nearer of a config's two recorded forms. All three are `significant`."""
    if wanted in (given, saved):
        return []
    found = [
        [change for change in changes(form, wanted) if not is_for_generation(change.field, saved)]
        for form in (given, saved)
    ]
    return min(found, key=len)


def is_for_generation(field: str, saved: dict[str, Any]) -> bool:
    """Whether `field` is a setting of generation that a load reads afresh, and that the graph cannot hold."""
    # transformers saves a `max_length` only if the config's class has another use for it.
    return field in _GENERATION or (field == "max_length" and field not in saved)


def _reduce(value: object, ignored: frozenset[str]) -> Any:
    if isinstance(value, dict):
        fields = {str(name): _reduce(item, ignored) for name, item in value.items() if name not in ignored}
        if isinstance(fields.get("id2label"), dict):
            fields["id2label"] = len(fields["id2label"])
        if fields.get("eos_token_id", ABSENT) is None:
            del fields["eos_token_id"]
        return fields
    if isinstance(value, list | tuple):
        return [_reduce(item, ignored) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}  # As transformers saves it.
    return int(value) if isinstance(value, float) and value.is_integer() else value
