"""Takes apart and rebuilds the containers that hold a program's arguments and results."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from aotc.bundle.plan import Tree
from aotc.runtime.outputs import Output


def constructor(tree: Tree) -> Callable[[list[Any]], Any]:
    """A function from the items of `tree` to the container that it describes.

    A class is used only if its module is imported already. Otherwise an `Output` stands in for it.
    """
    if tree.kind in ("tuple", "list"):
        return tuple if tree.kind == "tuple" else list
    keys: tuple[Any, ...] = tree.keys
    module, _, name = tree.kind.partition(":")
    cls: Any = sys.modules.get(module)
    for part in name.split("."):
        cls = getattr(cls, part, None)
    if not isinstance(cls, type):
        cls = dict if tree.kind == "dict" else Output
    if issubclass(cls, tuple):
        return cls._make if hasattr(cls, "_make") else cls  # type: ignore[attr-defined]
    if not dataclasses.is_dataclass(cls):
        return lambda items: cls(zip(keys, items, strict=True))
    if issubclass(cls, dict):
        return lambda items: cls(**dict(zip(keys, items, strict=True)))

    def fill(items: list[Any]) -> Any:
        # The trace already ran __post_init__, and running it again would apply it twice.
        instance = object.__new__(cls)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(instance, key, item)
        return instance

    return fill
