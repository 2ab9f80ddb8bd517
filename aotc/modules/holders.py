"""Finds the modules that any object holds, such as a pipeline or a list, and names each by its path."""

import contextlib
import re
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from aotc.ir.text_digest import text_digest
from aotc.modules.marks import COMPILABLE, marked_functions
from aotc.modules.values import is_library

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_OPEN = (types.SimpleNamespace, UserDict, UserList, ChainMap)


class Holder(torch.nn.Module):
    """Stands for an object that is no module. Its children are the modules in that object."""

    def __init__(self) -> None:
        super().__init__()
        self.training = False


def root_of(thing: object) -> Any:
    """A module, a marked function as it was written, or a `Holder` of the modules in `thing`, if any."""
    if isinstance(thing, torch.nn.Module):
        return thing
    if isinstance(thing, types.FunctionType):
        function = getattr(thing, "__wrapped__", None)
        return function if function in marked_functions(COMPILABLE) else None
    # A bundle knows its model by the name of the class.
    root = type(type(thing).__qualname__, (Holder,), {})()
    for (*outer, name), _, module in _held(thing):
        parent = root
        for step in outer:
            if not isinstance(getattr(parent, step, None), Holder):
                parent.add_module(step, Holder())
            parent = getattr(parent, step)
        parent.add_module(name, module)
    return root if list(root.children()) else None


def places_in(root: object) -> dict[str, Any]:
    """Each module in `root` that has a forward of Python's, by its first path. A function is at ''."""
    if not isinstance(root, torch.nn.Module):
        return {} if root is None else {"": root}
    return {
        place: module
        for place, module in root.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
        and ("forward" in vars(module) or type(module).forward is not torch.nn.Module.forward)
    }


def is_trivial(module: object) -> bool:
    """Whether this is one of torch's layers that has no weights. Alone, it runs no faster compiled."""
    if not isinstance(module, torch.nn.Module) or not type(module).__module__.startswith("torch."):
        return False
    return next(module.parameters(), None) is None


def owners_in(thing: object) -> dict[int, object]:
    """The objects that lead from `thing` to the modules that it holds, by their ids."""
    held = () if isinstance(thing, torch.nn.Module | types.FunctionType) else _held(thing)
    return {id(owner): owner for _, owners, _ in held for owner in owners}


def held_ids(owners: Mapping[int, object]) -> list[int]:
    """The ids of the modules in these objects, and of those among them that they hold in turn."""
    values = (value for owner in owners.values() for _, value in _members(owner))
    return [id(value) for value in values if id(value) in owners or issubclass(type(value), torch.nn.Module)]


def _held(thing: object) -> Iterator[tuple[tuple[str, ...], tuple[object, ...], torch.nn.Module]]:
    """The outermost modules, the nearest first, each with its path and the objects along that."""
    waiting, seen = deque[tuple[tuple[str, ...], tuple[object, ...]]]([((), (thing,))]), {id(thing): thing}
    while waiting:
        path, owners = waiting.popleft()
        for key, value in _members(owners[-1]):
            if issubclass(type(value), torch.nn.Module):
                yield (*path, _name(key)), owners, value
            elif type(value) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                waiting.append(((*path, _name(key)), (*owners, value)))


def _members(owner: Any) -> list[tuple[object, Any]]:
    """What an object stores. No property runs, and nothing leads on from a class, a function or a logger."""
    cls, found = type(owner), list[tuple[object, Any]]()
    if issubclass(cls, dict):
        found += dict.items(owner)
    elif issubclass(cls, list | tuple | deque):
        found += zip(getattr(cls, "_fields", range(len(owner))), owner, strict=False)
    elif cls is types.MappingProxyType:
        found += owner.items()
    if issubclass(cls, type | types.ModuleType) or (is_library(cls.__module__) and cls not in _OPEN):
        return found
    if cls.__dictoffset__:
        found += object.__getattribute__(owner, "__dict__").items()
    for name, slot in [member for base in cls.__mro__ for member in vars(base).items()]:
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # An empty slot.
                found.append((name, slot.__get__(owner)))
    return found


def _name(key: object) -> str:
    """A key as a step of a path. It can be no attribute of a `Holder`, and holds no dot or colon."""
    name = str(key)
    if not re.fullmatch(r"[\w-]+", name):
        return text_digest(name).replace(" ", "_")
    return f"{name}_" if name in _TAKEN else name


_TAKEN = frozenset(dir(Holder)) | frozenset(torch.nn.Module.__annotations__)
