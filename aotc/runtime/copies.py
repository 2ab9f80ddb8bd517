"""Leaves an attached module's forward out of its copies, so that each is a plain module.

`copy`, `pickle` and `DataParallel` look their methods up on the instance, so entries in its `__dict__` can
stand in for them, and its class stays as it is.
"""

import copy
from typing import Any

import torch

from aotc.ops.watch import ABSENT

_METHODS = ("__getstate__", "__deepcopy__", "_replicate_for_data_parallel")


def keep_copies_plain(module: torch.nn.Module, forward: object, displaced: object) -> None:
    """Makes each copy of `module` have the `displaced` forward, or its class's, in the place of `forward`."""
    for name in _METHODS:
        if hasattr(type(module), name):
            vars(module)[name] = _Copier(module, name, forward, displaced)


def forget_copies(owner: object, forward: object) -> None:
    """Undoes `keep_copies_plain` for this forward."""
    for name in _METHODS:
        if isinstance(copier := vars(owner).get(name), _Copier) and copier.forward is forward:
            del vars(owner)[name]


class _Copier:
    """Calls one of a class's copying methods, and takes aotc's entries out of the result."""

    def __init__(self, module: torch.nn.Module, name: str, forward: object, displaced: object) -> None:
        self._module, self._name, self.forward, self._displaced = module, name, forward, displaced

    def __call__(self, *args: Any) -> Any:
        result = getattr(type(self._module), self._name)(self._module, *args)
        if result is vars(self._module):
            result = dict(result)
        table = vars(result) if isinstance(result, torch.nn.Module) else result
        if not isinstance(table, dict) or result is self._module:
            return result
        for name in _METHODS:
            if isinstance(table.get(name), _Copier):
                del table[name]
        if "forward" in table and vars(self._module).get("forward") is self.forward:
            del table["forward"]
            if self._displaced is not ABSENT:
                is_deep = self._name == "__deepcopy__"
                table["forward"] = copy.deepcopy(self._displaced, *args) if is_deep else self._displaced
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Copier":
        """A class's own `__deepcopy__` copies every entry, and the call above then drops this one."""
        return self
