"""Leaves an attached module's forward out of its copies, so that each is a plain module.

`copy`, `pickle` and `DataParallel` look their methods up on the instance, so entries in its `__dict__` can
stand in for them. Only `__copy__` is looked up on the class, so a class that has one gets a stand-in too.
"""

import copy
import operator
import types
import weakref
from typing import Any

import torch

from aotc.modules.watch import ABSENT
from aotc.runtime.attach.generating import OwnCall
from aotc.runtime.attach.layouts import layouts_of

METHODS = ("__getstate__", "__deepcopy__", "_replicate_for_data_parallel", "share_memory")


def keep_copies_plain(module: torch.nn.Module, forward: object, displaced: object) -> None:
    """Makes each copy of `module` have the `displaced` forward, or its class's, in the place of `forward`."""
    for name in METHODS:
        if hasattr(type(module), name):
            vars(module)[name] = _Copier(module, name, forward, displaced)
    if hasattr(cls := type(module), "__copy__"):
        if not isinstance(vars(cls).get("__copy__"), _ClassCopier):
            cls.__copy__ = _ClassCopier(cls)  # type: ignore[attr-defined]
        vars(cls)["__copy__"].forwards.add(forward)


def forget_copies(owner: object, forward: object) -> None:
    """Undoes `keep_copies_plain` for this forward."""
    for name in METHODS:
        if isinstance(copier := vars(owner).get(name), _Copier) and copier.forward is forward:
            del vars(owner)[name]
    if isinstance(shared := vars(type(owner)).get("__copy__"), _ClassCopier):
        shared.forget(forward)


class _ClassCopier:
    """Stands in for a class's `__copy__` while any of its instances is attached, by one of `forwards`."""

    def __init__(self, cls: Any) -> None:
        self._cls, self._defined, self._method = cls, vars(cls).get("__copy__"), cls.__copy__
        self.forwards: weakref.WeakSet[object] = weakref.WeakSet()

    def __get__(self, module: object, cls: type | None = None) -> Any:
        return self if module is None else types.MethodType(self, module)

    def __call__(self, module: torch.nn.Module) -> Any:
        copier, result = vars(module).get("__getstate__"), self._method(module)
        return copier.plain(result) if isinstance(copier, _Copier) else result

    def forget(self, forward: object) -> None:
        self.forwards.discard(forward)
        if not self.forwards:
            del self._cls.__copy__
            if self._defined is not None:
                self._cls.__copy__ = self._defined


class _Copier:
    """Calls one of a class's copying methods, and takes aotc's entries out of the result."""

    def __init__(self, module: torch.nn.Module, name: str, forward: object, displaced: object) -> None:
        self._module, self._name, self.forward, self._displaced = module, name, forward, displaced

    def __call__(self, *args: object) -> Any:
        if layouts := layouts_of(self._module):
            # A filter cannot be put back once it is in shared memory, and that goes for the children's too.
            (layouts.settle if self._name == "share_memory" else layouts.restore)()
        return self.plain(getattr(type(self._module), self._name)(self._module, *args), *args)

    def plain(self, result: Any, *memo: object, depth: int = 2) -> Any:
        """A copy, or a state that may hold the module's `__dict__` in a tuple, a list or another dict."""
        if isinstance(result, torch.nn.Module):
            if result is not self._module and depth == 2:
                object.__setattr__(result, "__dict__", self._without_entries(vars(result), memo))
        elif isinstance(result, dict) and self._has_entries(result):
            return self._without_entries(result, memo)
        elif depth and type(result) in (tuple, list, dict):
            parts = list(result.values() if type(result) is dict else result)
            plain = [self.plain(part, depth=depth - 1) for part in parts]
            if not all(map(operator.is_, plain, parts)):
                return type(result)(zip(result, plain, strict=True) if type(result) is dict else plain)
        return result

    def _has_entries(self, table: dict[Any, Any]) -> bool:
        return table.get("forward") is self.forward or isinstance(table.get("__getstate__"), _Copier)

    def _without_entries(self, table: dict[Any, Any], memo: tuple[Any, ...]) -> dict[Any, Any]:
        table = {name: value for name, value in table.items() if not isinstance(value, _Copier | OwnCall)}
        if "forward" in table and vars(self._module).get("forward") is self.forward:
            del table["forward"]
            if self._displaced is not ABSENT:
                table["forward"] = copy.deepcopy(self._displaced, *memo) if memo else self._displaced
        return table

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Copier":
        """A class's own `__deepcopy__` copies every entry, and the call above then drops this one."""
        return self
