"""Writes plans as JSON and reads them back, checking every field against its annotation.

A field at its default is never written. So a new field with a default changes no stored bytes, and so no hash
of them, and what was written before it existed can still be read.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from aotc.errors import CorruptArtifact
from aotc.ir import plan
from aotc.ir.specs import adapters, kernels, packing, programs
from aotc.ir.specs.stored import StoredSpec

T = TypeVar("T")
_TAG = "is"
# Each record by its tag. Bundles hold the tags, so one never changes, whatever its class comes to be called.
_RECORDS: dict[str, type] = {
    "TensorType": plan.TensorType,
    "Ref": plan.Ref,
    "Sym": plan.Sym,
    "Const": plan.Const,
    "Tree": plan.Tree,
    "Cut": plan.Cut,
    "Op": plan.Op,
    "Call": plan.Call,
    "Branch": plan.Branch,
    "Return": plan.Return,
    "Artifact": plan.Artifact,
    "Piece": plan.Piece,
    "Merge": plan.Merge,
    "View": plan.View,
    "Weight": plan.Weight,
    "Packing": packing.Packing,
    "Scheme": packing.Scheme,
    "StoredPart": packing.StoredPart,
    "Assumption": plan.Assumption,
    "Variant": plan.Variant,
    "Program": plan.Program,
    "Kernel": kernels.StoredKernel,
    "Spec": StoredSpec,
    "Backbone": programs.BackboneSpec,
    "Vision": programs.VisionSpec,
    "Padded": programs.PaddedSpec,
    "Seq2Seq": programs.Seq2SeqSpec,
    "Module": programs.ModuleSpec,
    "Adaptable": adapters.Adaptable,
    "LoraSlot": adapters.LoraSlot,
}
_TAGS = {cls: tag for tag, cls in _RECORDS.items()}


class UnknownField(TypeError):
    """A record has a field that its class lacks, as one written by a later release may."""


def set_fields(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their default."""
    values = ((name, getattr(record, name), default) for name, default in _defaults(record.__class__))
    return {name: value for name, value, default in values if value != default}


def from_fields(cls: type[T], values: Mapping[str, object]) -> T:
    """The dataclass with these fields, lists becoming tuples. Raises TypeError if they do not fit it."""
    checks, fields = _field_checks(cls), {}  # type: ignore[arg-type]
    for name, value in values.items():
        fields[name] = value = _freeze(value)
        if name not in checks:
            raise UnknownField(f"{cls.__name__} has no field {name!r:.40}")
        if not checks[name](value):
            raise TypeError(f"{cls.__name__}.{name} has the wrong type")
    return cls(**fields)


def store_spec(kind: str, spec: object) -> StoredSpec:
    """A dataclass as a program holds it, under the fixed name `kind`."""
    return StoredSpec(kind, set_fields(spec))


def read_spec(stored: StoredSpec, cls: type[T]) -> T:
    """The dataclass that `store_spec` was given."""
    with _reading(f"the settings of a program's {stored.kind}"):
        return from_fields(cls, stored.settings)


def dumps(value: object) -> bytes:
    """`value` as JSON text: the same bytes for the same value. A record has its tag under `is`."""
    return json.dumps(_encode(value), separators=(",", ":"), allow_nan=False).encode()


def digest(value: object) -> str:
    """The SHA-256 of `dumps(value)`."""
    return hashlib.sha256(dumps(value)).hexdigest()


def loads(data: bytes | str, cls: type[T], origin: str = "a plan") -> T:
    """The `cls` that `dumps` wrote as `data`. Lists come back as tuples."""
    with _reading(origin):
        value = _freeze(json.loads(data, object_hook=_decode))
        if not isinstance(value, cls):
            raise TypeError(f"it holds no {cls.__name__}")
    return value


@contextlib.contextmanager
def _reading(origin: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptArtifact(f"{origin} cannot be read: {error}", "run aotc build again") from error


def _encode(value: object) -> object:
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, dict):
        # As pairs, since order matters and a user's key could be `is`.
        return {_TAG: "map", "items": [[key, _encode(item)] for key, item in value.items()]}
    if dataclasses.is_dataclass(value):
        return {_TAG: _TAGS[type(value)], **{name: _encode(item) for name, item in set_fields(value).items()}}
    return value


def _decode(data: dict[str, Any]) -> object:
    tag = data.pop(_TAG)
    if tag == "map":
        return {key: _freeze(item) for key, item in data["items"]}
    return from_fields(_RECORDS[tag], data)


def _freeze(value: object) -> object:
    return tuple([_freeze(item) for item in value]) if isinstance(value, list) else value


@functools.cache
def _defaults(cls: type) -> list[tuple[str, object]]:
    return [
        (each.name, each.default if each.default_factory is dataclasses.MISSING else each.default_factory())
        for each in dataclasses.fields(cls)
    ]


@functools.cache
def _field_checks(cls: type) -> dict[str, Callable[[Any], bool]]:
    hints = typing.get_type_hints(cls, localns={"Arg": plan.Arg})
    return {each.name: _check(hints[each.name]) for each in dataclasses.fields(cls)}


def _check(hint: Any) -> Callable[[Any], bool]:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if hint is float:
        return lambda value: isinstance(value, int | float)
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
        isinstance(value, tuple)
        and len(value) == len(inner)
        and all(check(item) for check, item in zip(inner, value, strict=True))
    )
