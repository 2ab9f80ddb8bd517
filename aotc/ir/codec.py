"""Writes plans as JSON and reads them back, checking every field against its annotation."""

import dataclasses
import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from aotc.errors import CorruptArtifact
from aotc.ir import plan
from aotc.ir.specs.attention import AttentionSpec

T = TypeVar("T")
_TAG = "is"
_CLASSES: dict[str, Any] = {
    name: cls for name, cls in {**vars(plan), "Site": AttentionSpec}.items() if dataclasses.is_dataclass(cls)
}
_TAGS = {cls: name for name, cls in _CLASSES.items()}


def encode(value: Any) -> Any:
    """`value` as JSON data. A record names its class under `is` and leaves out fields at their default."""
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        # As pairs, since order matters and a user's key could be `is`.
        return {_TAG: "map", "items": [[key, encode(item)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value):
        record = {_TAG: _TAGS[type(value)]}
        for field in dataclasses.fields(value):
            item = getattr(value, field.name)
            default = field.default if field.default_factory is dataclasses.MISSING else {}
            if item != default:
                record[field.name] = encode(item)
        return record
    return value


def dumps(value: Any) -> bytes:
    """`value` as JSON text: the same bytes for the same value."""
    return json.dumps(encode(value), separators=(",", ":"), allow_nan=False).encode()


def digest(value: Any) -> str:
    """The SHA-256 of `dumps(value)`."""
    return hashlib.sha256(dumps(value)).hexdigest()


def loads(data: bytes | str, cls: type[T], origin: str = "a plan") -> T:
    """The `cls` that `dumps` wrote as `data`. Lists come back as tuples."""
    try:
        value = _freeze(json.loads(data, object_hook=_record))
        if not isinstance(value, cls):
            raise TypeError(f"it holds no {cls.__name__}")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptArtifact(f"{origin} cannot be read: {error}", "run aotc build again") from error
    return value


def _freeze(value: Any) -> Any:
    return tuple([_freeze(item) for item in value]) if isinstance(value, list) else value


def _record(data: dict[str, Any]) -> Any:
    tag = data.pop(_TAG)
    if tag == "map":
        return {key: _freeze(item) for key, item in data["items"]}
    checks = _field_checks(tag)
    fields = {name: _freeze(item) for name, item in data.items()}
    for name, item in fields.items():
        if not checks[name](item):
            raise TypeError(f"{tag}.{name} has the wrong type")
    return _CLASSES[tag](**fields)


@functools.cache
def _field_checks(tag: str) -> dict[str, Callable[[Any], bool]]:
    return {name: _check(hint) for name, hint in typing.get_type_hints(_CLASSES[tag]).items()}


def _check(hint: Any) -> Callable[[Any], bool]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is None:
        return lambda value: isinstance(value, hint)
    if origin is typing.Literal:
        return lambda value: value in parts
    inner = [_check(part) for part in parts if part is not Ellipsis]
    if origin in (typing.Union, types.UnionType):
        return lambda value: any(check(value) for check in inner)
    if origin is dict:
        return lambda value: (
            isinstance(value, dict) and all(map(inner[0], value)) and all(map(inner[1], value.values()))
        )
    if parts[-1] is Ellipsis:
        return lambda value: isinstance(value, tuple) and all(map(inner[0], value))
    return lambda value: (
        isinstance(value, tuple) and all(check(item) for check, item in zip(inner, value, strict=True))
    )
