"""Describes Python containers and constants in the plan's terms, for the trace and the contract alike."""

import dataclasses
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aotc.ir.plan import Arg, Const, Tree
from aotc.modules.caches import cache_kind, is_cache
from aotc.ops.dispatch import as_const

# Kinds that stand for more than one class. A mapping with `FIELDS` also has each item as an attribute.
MAPPING, FIELDS, SEQUENCE = "mapping", "mapping with attributes", "sequence"


class Fields(dict[Any, Any]):
    """What a trace is given for a mapping that is no dict, such as a tokenizer's `BatchEncoding`."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


_CLASSES = {"tuple": tuple, "list": list, "dict": dict, SEQUENCE: list, MAPPING: Fields, FIELDS: Fields}


def class_kind(cls: type) -> str:
    """What a `Tree` calls this class."""
    return cls.__name__ if cls in (tuple, list, dict) else f"{cls.__module__}:{cls.__qualname__}"


def open_container(value: Any) -> tuple[str, tuple[Any, ...], tuple[Any, ...]] | None:
    """The kind, keys and items of a container that a `Tree` can describe, else `None`."""
    cls = type(value)
    kind = class_kind(cls)
    if isinstance(value, defaultdict):
        return None  # Its factory is code.
    if isinstance(value, dict):
        return kind, tuple(value), tuple(value.values())
    if isinstance(value, tuple | list):
        return kind, getattr(value, "_fields", ()), tuple(value)
    if dataclasses.is_dataclass(cls):
        names = tuple(field.name for field in dataclasses.fields(value))
        return kind, names, tuple(getattr(value, name) for name in names)
    if isinstance(value, Mapping):
        return MAPPING, tuple(value), tuple(value[key] for key in value)
    return None


def is_of_kind(value: Any, found: str, kind: str) -> bool:
    """Whether `value`, whose own kind is `found`, is of a pattern's `kind`."""
    if kind == SEQUENCE:
        return found in ("list", "tuple")
    if kind not in (MAPPING, FIELDS):
        # A script's classes are in `__main__` when it runs and in its own module when it is imported.
        return found.rpartition(":")[2] == kind.rpartition(":")[2]
    if not isinstance(value, Mapping) or (found != MAPPING and not isinstance(value, dict)):
        return False
    if hasattr(type(value), "__missing__"):
        return False
    if kind == FIELDS and any(getattr(value, str(key), value) is not value[key] for key in value):
        return False
    held: Any = value  # A subclass of dict may give other items than it holds.
    return found in ("dict", MAPPING) or all(value[key] is item for key, item in dict.items(held))


def literal(value: Any) -> Arg:
    """A constant as a plan writes it. Raises `TypeError` for anything else."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else Const("float", str(value))
    # Not a subclass, such as an enum, which a plan would give back as a plain value.
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, complex):
        return Const("complex", str(value))
    const = Const("cache", cache_kind(value)) if is_cache(value) else as_const(value)
    if const is None:
        raise TypeError(f"a {type(value).__name__} is not a tensor, a constant or a container of them")
    return const


def describe(value: object, leaf: Callable[[Any, str], Arg], path: str = "") -> Arg:
    """`value` as nested `Tree`s. `leaf` is given everything else, with its path, such as `x[0].mask`."""
    opened = open_container(value)
    if opened is None:
        return leaf(value, path)
    kind, keys, items = opened
    if not all(isinstance(key, str | int) for key in keys):
        raise TypeError("a dict's keys must be strings or integers")
    paths = [item_path(path, key) for key in keys or range(len(items))]
    return Tree(kind, tuple(describe(i, leaf, p) for i, p in zip(items, paths, strict=True)), keys)


def item_path(path: str, key: str | int | Const) -> str:
    """How a message names one item of the container at `path`."""
    return f"{path}[<{key.name}>]" if isinstance(key, Const) else f"{path}[{key!r}]"


def map_tensors(value: object, change: Callable[[torch.Tensor], Any]) -> Any:
    """`value` with `change` applied to each tensor. Only the containers in which that changes one are new."""
    if isinstance(value, torch.Tensor):
        return change(value)
    opened = open_container(value)
    if opened is None or isinstance(value, torch.Size):
        return value
    items = [map_tensors(item, change) for item in opened[2]]
    if all(map(operator.is_, items, opened[2])):
        return value
    changed = container_maker(type(value), opened[1])(items)
    for name, attribute in getattr(value, "__dict__", {}).items():
        vars(changed).setdefault(name, attribute)
    return changed


def container_maker(cls: Any, keys: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
    """A function from the items of a container of this class, with these keys, to the container."""
    if issubclass(cls, tuple | list):
        return (lambda items: cls(*items)) if hasattr(cls, "_fields") else cls
    if issubclass(cls, dict):
        by_keyword = dataclasses.is_dataclass(cls)
        return lambda items: (
            cls(**dict(zip(keys, items, strict=True))) if by_keyword else cls(zip(keys, items, strict=True))
        )

    if issubclass(cls, Mapping) and not dataclasses.is_dataclass(cls):
        return lambda items: cls(dict(zip(keys, items, strict=True)))

    def fill(items: list[Any]) -> Any:
        # The items have been through __post_init__ already, and must not go through it twice.
        instance = object.__new__(cls)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(instance, key, item)
        return instance

    return fill


def find_class(tree: Tree) -> type | None:
    """The class of a container, if this process has it. Nothing is imported."""
    if tree.kind in _CLASSES:
        return _CLASSES[tree.kind]
    module, _, name = tree.kind.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type):
        return found
    # It may be local to a function, or in a script that is now imported and was then run.
    classes = [cls for base in (object, tuple) for cls in base.__subclasses__()]
    fields = (
        (cls, getattr(cls, "__dataclass_fields__", None) or getattr(cls, "_fields", ()))
        for cls in classes
        if cls.__qualname__ == name
    )
    return next(
        (cls for cls, keys in reversed(list(fields)) if (*keys,) == tree.keys[: len(keys)] and keys), None
    )
