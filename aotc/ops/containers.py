"""Describes Python containers and constants in the plan's terms, for the trace and the contract alike."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from aotc.bundle.plan import Arg, Const, Tree
from aotc.ops.dispatch import as_const


def open_container(value: Any) -> tuple[str, tuple[Any, ...], tuple[Any, ...]] | None:
    """The kind, keys and items of a container that a `Tree` can describe, else `None`."""
    cls = type(value)
    kind = cls.__name__ if cls in (tuple, list, dict) else f"{cls.__module__}:{cls.__qualname__}"
    if isinstance(value, dict):
        return kind, tuple(value), tuple(value.values())
    if isinstance(value, tuple | list):
        return kind, getattr(value, "_fields", ()), tuple(value)
    if dataclasses.is_dataclass(cls):
        names = tuple(field.name for field in dataclasses.fields(value))
        return kind, names, tuple(getattr(value, name) for name in names)
    return None


def literal(value: Any) -> Arg:
    """A constant as a plan writes it. Raises `TypeError` for anything else."""
    if isinstance(value, float) and not math.isfinite(value):
        return Const("float", str(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return Const("complex", str(value))
    const = as_const(value)
    if const is None:
        raise TypeError(f"a {type(value).__name__} is not a tensor, a constant or a container of them")
    return const


def describe(value: Any, leaf: Callable[[Any, str], Arg], path: str = "") -> Arg:
    """`value` as nested `Tree`s. `leaf` is given everything else, with its path, such as `x[0].mask`."""
    opened = open_container(value)
    if opened is None:
        return leaf(value, path)
    kind, keys, items = opened
    if not all(isinstance(key, str | int) for key in keys):
        raise TypeError("a dict's keys must be strings or integers")
    paths = [item_path(path, key) for key in keys or range(len(items))]
    return Tree(kind, tuple(describe(i, leaf, p) for i, p in zip(items, paths, strict=True)), keys)


def item_path(path: str, key: str | int) -> str:
    """How a message names one item of the container at `path`."""
    return f"{path}[{key!r}]"
