"""Finds the globals and class attributes that a user's code names, for a build to put back."""

import types
from collections import defaultdict
from typing import Any

import torch

from aotc.modules.values import is_library
from aotc.modules.watch import ABSENT


class NamedState:
    """Follows names from each `forward`, within the packages that define the modules.

    Other packages keep what they set up on first use, and code that no forward names may hold a data set.
    """

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._names = {"forward", "__call__"}
        self._classes: set[int] = set()
        # What has been met and is not known to be the user's, by the name of its package.
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        self._tables: dict[int, Table] = {}

    def meet(self, value: object) -> None:
        """Notes an object that the model can reach."""
        cls: Any = type(value)
        if cls is types.FunctionType:
            self._waiting[_package(value.__globals__.get("__name__"))].append(value)  # type: ignore[attr-defined]
        elif cls is types.ModuleType:
            self._waiting[_package(getattr(value, "__name__", None))].append(value)
        elif issubclass(cls, torch.nn.Module):
            self._packages.update(_package(base.__module__) for base in cls.__mro__)
        cls = value if issubclass(cls, type) else cls
        for owner in () if id(cls) in self._classes else cls.__mro__:
            if id(owner) not in self._classes:
                self._classes.add(id(owner))
                self._waiting[_package(owner.__module__)].append(owner)

    @property
    def tables(self) -> list["Table"]:
        """Each class and table of globals in which the code may use a name."""
        return list(self._tables.values())

    def values(self) -> list[Any]:
        """What is held under each name that the code may use, and has not been given yet."""
        for package in [each for each in self._packages if not is_library(each)]:
            for met in self._waiting.pop(package, ()):
                if isinstance(met, types.FunctionType):
                    names = _names(met.__code__)
                    self._names |= names
                    table = self._table(met.__globals__)
                    table.names |= names
                else:
                    self._table(met if isinstance(met, type) else vars(met)).names = self._names
        return [value for table in self._tables.values() for value in table.newly_named()]

    def _table(self, owner: Any) -> "Table":
        if id(owner) not in self._tables:
            self._tables[id(owner)] = Table(owner)
        return self._tables[id(owner)]


class Table:
    """A class or a table of globals as it was, and the `names` in it that the code may use."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._is_class = owner, isinstance(owner, type)
        self._entries = vars(owner) if self._is_class else owner
        self._held = dict(self._entries)
        self._unnamed = set(self._held)
        self.names: set[str] = set()

    def newly_named(self) -> list[Any]:
        """The values whose names have been added since this was last asked."""
        found = self._unnamed & self.names
        self._unnamed -= found
        return [self._held[name] for name in found]

    def is_same(self) -> bool:
        """Whether each of the names has the value that it had, or still none."""
        return not self._changed()

    def restore(self) -> None:
        """Gives each of the names the value that it had, or none."""
        put, drop = (type.__setattr__, type.__delattr__) if self._is_class else (dict.__setitem__, dict.pop)
        for name in self._changed():
            if name in self._held:
                put(self._owner, name, self._held[name])
            else:
                drop(self._owner, name)

    def _changed(self) -> list[str]:
        names = self.names.intersection([*self._entries, *self._held])
        now = {name: self._entries.get(name, ABSENT) for name in names}
        # A second import of a submodule would not put it in its package again.
        return [
            name
            for name, value in now.items()
            if (value is not self._held[name] if name in self._held else type(value) is not types.ModuleType)
        ]


def _package(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)
