"""Finds the globals and class attributes that a user's code names, for a build to put back."""

import types
from collections.abc import Iterator
from typing import Any

import torch

from aotc.modules.values import is_library


class NamedState:
    """Follows names from each `forward`, within the packages that define the modules.

    Other packages keep what they set up on first use, and code that no forward names may hold a data set.
    """

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._names = {"forward", "__call__"}
        self._owners: dict[int, Any] = {}
        self._functions: list[types.FunctionType] = []
        self._given: set[tuple[int, str]] = set()

    def meet(self, value: object) -> None:
        """Notes an object that the model can reach."""
        cls = type(value)
        if issubclass(cls, torch.nn.Module):
            self._packages |= {_package(base.__module__) for base in cls.__mro__}
        if isinstance(value, types.FunctionType):
            self._functions.append(value)
        for owner in (value if issubclass(cls, type) else cls).__mro__:  # type: ignore[attr-defined]
            self._owners[id(owner)] = owner
        if cls is types.ModuleType:
            self._owners[id(value)] = value

    def variables(self) -> Iterator[tuple[Any, str]]:
        """Each class or table of globals, with a name in it that the code may use, and has not been given."""
        named: list[tuple[Any, str]] = []
        for function in self._functions:
            if self._is_users(function.__globals__.get("__name__")):
                names = set(_names(function.__code__))
                self._names |= names
                named += [(function.__globals__, name) for name in names]
        for owner in self._owners.values():
            is_class = isinstance(owner, type)
            if self._is_users(owner.__module__ if is_class else owner.__name__):
                named += [(owner if is_class else vars(owner), name) for name in self._names]
        for owner, name in named:
            if (id(owner), name) not in self._given:
                self._given.add((id(owner), name))
                yield owner, name

    def _is_users(self, module: str | None) -> bool:
        return _package(module) in self._packages and not is_library(module)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
