"""Checks a JSON schema's size, which llguidance does not do before it recurses into it."""

import json
from collections.abc import Mapping

from aotc.errors import UsageError

_MOST_CHARACTERS = 256 * 1024
_MOST_VALUES = 10_000
_MOST_PROPERTIES = 5000  # the time to compile an object grows with the square of their number
_MOST_LEVELS = 64
_MOST_LEVELS_THROUGH_REFERENCES = 1500
LONGEST_PATTERN = 2048
# Without a bound, a model that would rather not go on writes spaces until its tokens run out.
_LAYOUT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


def schema_text(schema: object, name: str = "json_schema") -> str:
    """`schema`, which is a dict or its JSON, as the text that follows `%json` in a Lark grammar."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, default=dict)
        if len(text) > _MOST_CHARACTERS:
            raise _too_large(name, f"it has more than {_MOST_CHARACTERS} characters")
        plain = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{name} is not JSON: {error}", "pass a schema as a dict, or as its JSON") from None
    if not isinstance(plain, dict):
        raise UsageError(
            f"{name} must be an object, not {plain!r:.80}", 'pass one such as {"type": "object"}'
        )
    _check_size(plain, name)
    return json.dumps({**plain, "x-guidance": _LAYOUT})


def _check_size(schema: Mapping[str, object], name: str) -> None:
    deepest_use: dict[str, int] = {}
    values: list[tuple[object, int]] = [(schema, 1)]
    for value, level in values:  # grows as it is read
        if len(values) > _MOST_VALUES:
            raise _too_large(name, f"it holds more than {_MOST_VALUES} values")
        if level > _MOST_LEVELS:
            raise _too_large(name, f"it nests more than {_MOST_LEVELS} levels deep")
        if isinstance(value, list):
            values += [(item, level + 1) for item in value]
        elif isinstance(value, dict):
            values += [(item, level + 1) for item in value.values()]
            if isinstance(target := value.get("$ref"), str):
                deepest_use[target] = level
            if isinstance(named := value.get("properties"), dict) and len(named) > _MOST_PROPERTIES:
                raise _too_large(name, f"an object has more than {_MOST_PROPERTIES} properties")
            if any(len(pattern) > LONGEST_PATTERN for pattern in _patterns(value)):
                raise _too_large(name, f"it has a pattern of more than {LONGEST_PATTERN} characters")
    # A reference is followed only once on any path, so no path is longer than this sum.
    if sum(deepest_use.values()) > _MOST_LEVELS_THROUGH_REFERENCES:
        raise _too_large(name, f"it refers to too many definitions, {len(deepest_use)}")


def _patterns(part: Mapping[str, object]) -> list[str]:
    names = part.get("patternProperties")
    found = [part.get("pattern"), *(names if isinstance(names, dict) else ())]
    return [pattern for pattern in found if isinstance(pattern, str)]


def _too_large(name: str, reason: str) -> UsageError:
    return UsageError(f"{name} is too large: {reason}", "use a simpler schema")
