"""Reads what chats and text completions have in common, as the options of `generate`."""

from dataclasses import dataclass
from typing import Any

from aotc.server import limits
from aotc.server.fields import Fields
from aotc.server.refusals import check_limit

# The fields that have the name and the meaning of an option.
_SAME: dict[str, tuple[type, ...]] = {
    "temperature": (float,),
    "top_p": (float,),
    "top_k": (int,),
    "min_p": (float,),
    "seed": (int,),
    "presence_penalty": (float,),
    "frequency_penalty": (float,),
    "repetition_penalty": (float,),
    "logit_bias": (dict,),
    "stop": (str, list),
    "stop_token_ids": (list,),
    "ignore_eos": (bool,),
}
_LEAST_TOP_P = 1e-9
# These change no answer.
IGNORED = (
    "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "prompt_cache_key",
    "prompt_cache_retention", "prompt_cache_options", "request_id",
)  # fmt: skip
# These are not implemented, and are taken only with the value that turns them off.
OFF = {
    "use_beam_search": False, "length_penalty": 1, "skip_special_tokens": True, "priority": 0,
    "spaces_between_special_tokens": True, "include_stop_str_in_output": False,
}  # fmt: skip


@dataclass(frozen=True)
class Delivery:
    """How many choices each prompt gets, whether they are streamed, and whether a stream ends with usage."""

    choices: int
    stream: bool
    include_usage: bool


def read_delivery(fields: Fields) -> Delivery:
    """The fields that shape the answer and not its tokens."""
    choices = fields.count("n", 1, limits.CHOICES) or 1
    if fields.take("best_of", int) not in (None, choices):
        raise fields.refusal("best_of", "is not implemented by this server, except as equal to n")
    stream = fields.inner("stream_options")
    include_usage = stream.take("include_usage", bool)
    stream.finish(ignored=("include_obfuscation", "continuous_usage_stats"))
    return Delivery(choices, bool(fields.take("stream", bool)), bool(include_usage))


def read_options(fields: Fields) -> dict[str, Any]:
    """The options of sampling, stopping and format. Those that are absent keep the model's settings."""
    options = {name: fields.take(name, kinds) for name, kinds in _SAME.items()}
    options["min_new_tokens"] = fields.count("min_tokens", 0)
    if options["top_k"] == -1:  # vLLM's word for all tokens
        options["top_k"] = 0
    if options["top_p"] == 0:
        options["top_p"] = _LEAST_TOP_P
    options |= _read_format(fields.inner("response_format"))
    structured = fields.inner("structured_outputs")
    for name, value in [
        ("json_schema", structured.take("json", dict)),
        ("regex", structured.take("regex", str)),
    ]:
        if value is not None and options.setdefault(name, value) is not value:
            raise fields.refusal("structured_outputs", "cannot be given with response_format")
    structured.finish()
    for name in ("stop_token_ids", "logit_bias"):
        check_limit(len(options[name] or ()), limits.TOKEN_IDS, f"token ids in {name}", name)
    if isinstance(options["stop"], list):
        options["stop"] = [each for each in options["stop"] if each != ""]
    for name in ("stop", "stop_token_ids", "logit_bias"):
        options[name] = options[name] or None
    return {name: value for name, value in options.items() if value is not None}


def _read_format(fields: Fields) -> dict[str, object]:
    kind = fields.choice("type", "text", "json_object", "json_schema")
    schema: dict[str, object] | None = None
    if kind == "json_schema":
        described = fields.inner("json_schema")
        schema = described.need("schema", dict)
        described.finish(ignored=("name", "description", "strict"))
    elif kind == "json_object":
        schema = {"type": "object"}
    fields.finish()
    return {} if schema is None else {"json_schema": schema}
