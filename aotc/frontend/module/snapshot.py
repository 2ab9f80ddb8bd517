"""Undoes whatever running a forward does to its module and its arguments."""

import collections
import contextlib
import functools
import operator
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from aotc.compat.private_torch import OpOverload, TorchDispatchMode, schema_of
from aotc.frontend.module.named_state import NamedState
from aotc.modules.values import is_library

# Only these classes' own methods are called, since a user's subclass may refuse changes.
_TABLES = (collections.OrderedDict, dict)
_COLLECTIONS: dict[Any, Any] = {
    list: list.extend,
    set: set.update,
    collections.deque: collections.deque.extend,
    bytearray: bytearray.extend,
}
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_HOLDERS = (torch.nn.Module, types.SimpleNamespace, collections.UserDict, collections.UserList)


@contextlib.contextmanager
def restoring(*roots: object) -> Iterator[None]:
    """On leaving, all that can be reached from `roots` is as it was, and so are the random generators."""
    snapshot = Snapshot([*roots, random.random.__self__])  # type: ignore[attr-defined]
    snapshot.undo.append(functools.partial(np.random.set_state, np.random.get_state()))
    try:
        with torch.random.fork_rng(devices=sorted(snapshot.gpus)), _SavingParameters(snapshot):
            yield
    finally:
        snapshot.restore()


class Snapshot:
    """Functions that each put one object back as it was, if it has changed.

    Memory that is as an `earlier` snapshot found it is not copied again.
    """

    def __init__(self, roots: list[Any], earlier: "Snapshot | None" = None) -> None:
        self.undo: list[Callable[[], object]] = []
        self.gpus: set[int] = set()
        # The memory of parameters, by address. It is large and seldom written, so it is copied only then.
        self.unsaved: dict[int, torch.UntypedStorage] = {}
        self._seen: dict[int, object] = {}
        self._slots: dict[type, list[Any]] = {}
        self._copies: dict[int, torch.Tensor] = {}
        self._earlier = earlier._copies if earlier else {}
        self._take(list(roots))

    def restore(self) -> None:
        """Puts everything back."""
        with torch.no_grad():
            for undo in self.undo:
                undo()

    @property
    def objects(self) -> list[object]:
        """All that `restore` may change."""
        return list(self._seen.values())

    def _take(self, waiting: list[Any]) -> None:
        named = NamedState()
        while waiting:
            value = waiting.pop()
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                named.meet(value)
                waiting += [*self._save(value), *self._save_attributes(value)]
            waiting = waiting or named.values()
        self.undo += [table.restore for table in named.tables]

    def save_memory(self, storage: torch.UntypedStorage) -> None:
        with torch.inference_mode(False):
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        saved = self._earlier.get(storage.data_ptr())
        if saved is None or not torch.equal(data.cpu(), saved):
            saved = data.to("cpu", copy=True)
        self._copies[storage.data_ptr()] = saved
        self.undo.append(lambda: torch.equal(data.cpu(), saved) or data.copy_(saved))

    def _save(self, value: Any) -> list[Any]:
        """Saves what `value` holds besides attributes, and gives the objects among that."""
        cls = type(value)
        if table := next((base for base in _TABLES if issubclass(cls, base)), None):
            items = list(table.items(value))
            self.undo.append(functools.partial(_refill_table, table, value, items))
            return [item for _, item in items]
        if base := next((base for base in _COLLECTIONS if issubclass(cls, base)), None):
            items = list(base.__iter__(value))
            self.undo.append(functools.partial(_refill, base, value, items))
            return items
        if issubclass(cls, tuple | frozenset):
            return list(value)
        if issubclass(cls, torch.Tensor):
            return self._save_tensor(value)
        if cls is torch.UntypedStorage:
            self.save_memory(value)
        elif issubclass(cls, np.ndarray) and value.flags.writeable and not issubclass(cls, np.memmap):
            self.undo.append(functools.partial(_reset_array, value, value.copy()))
        elif cls is torch.Generator:
            self.undo.append(functools.partial(value.set_state, value.get_state()))
        elif cls is random.Random:
            self.undo.append(functools.partial(value.setstate, value.getstate()))
        elif cls is types.CellType:
            with contextlib.suppress(ValueError):  # An empty cell.
                self.undo.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif cls is types.FunctionType and not is_library(value.__module__):
            return [value.__closure__, value.__defaults__]
        elif cls is types.MethodType:
            return [value.__self__, value.__func__]
        elif cls is staticmethod or cls is classmethod:
            return [value.__func__]
        elif cls is property:
            return [value.fget]
        elif cls is functools.partial:
            return [value.func, value.args, value.keywords]
        return []

    def _save_attributes(self, value: object) -> list[Any]:
        """Saves the attributes of a module or of a user's object. Not those of a logger or a queue."""
        cls = type(value)
        if issubclass(cls, type | types.ModuleType) or (
            is_library(cls.__module__) and not issubclass(cls, _HOLDERS)
        ):
            return []
        if cls not in self._slots:
            members = [member for base in cls.__mro__ for member in vars(base).values()]
            self._slots[cls] = [member for member in members if type(member) is types.MemberDescriptorType]
        found = [vars(value)] if cls.__dictoffset__ else []
        for slot in self._slots[cls]:
            with contextlib.suppress(AttributeError):  # An empty slot.
                found.append(held := slot.__get__(value))
                self.undo.append(functools.partial(_reset_slot, slot, value, held))
        return found

    def _save_tensor(self, tensor: torch.Tensor) -> list[torch.UntypedStorage]:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or tensor.is_nested:
            return []
        self.gpus |= {tensor.device.index} if tensor.is_cuda else set()
        self.undo.append(functools.partial(_reset_tensor, tensor, tensor.data, tensor.requires_grad))
        storage = tensor.untyped_storage()
        if isinstance(tensor, torch.nn.Parameter):
            self.unsaved[storage.data_ptr()] = storage
            return []
        return [storage]


class _SavingParameters(TorchDispatchMode):
    """Copies a parameter just before an operator first writes to it."""

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(op) if isinstance(op, OpOverload) else None
        for place, parameter in enumerate(schema.arguments if schema and schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(parameter.name)
                for tensor in given if isinstance(given, list) else [given]:
                    self._before_write(tensor)
        return op(*args, **kwargs)

    def _before_write(self, tensor: Any) -> None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            storage = self._snapshot.unsaved.pop(tensor.untyped_storage().data_ptr(), None)
            if storage is not None:
                self._snapshot.save_memory(storage)


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill_table(base: Any, table: Any, items: list[tuple[Any, Any]]) -> None:
    if not _same(
        [part for item in base.items(table) for part in item], [part for item in items for part in item]
    ):
        base.clear(table)
        for key, item in items:
            base.__setitem__(table, key, item)


def _refill(base: Any, collection: Any, items: list[Any]) -> None:
    if not _same(list(base.__iter__(collection)), items):
        base.clear(collection)
        _COLLECTIONS[base](collection, items)


def _reset_slot(slot: Any, owner: object, held: object) -> None:
    # A slot of a class that is written in C may be read-only.
    with contextlib.suppress(AttributeError):
        slot.__set__(owner, held)


def _reset_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.tobytes() != saved.tobytes():
        np.copyto(array, saved)


def _reset_tensor(tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool) -> None:
    if (tensor.device, tensor.dtype) != (data.device, data.dtype) or not tensor.is_set_to(data):
        tensor.data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
