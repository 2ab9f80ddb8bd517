"""Undoes whatever running a forward does to its module and its arguments."""

import collections
import contextlib
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Container, Iterable, Iterator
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


def _same_state(now: Any, before: Any) -> bool:
    """NumPy gives a generator's state as dicts of numbers and arrays."""
    if isinstance(now, dict):
        return now.keys() == before.keys() and all(_same_state(now[key], before[key]) for key in now)
    return np.array_equal(now, before)


# How the state of each kind of random generator is read, written and compared.
_GENERATORS: dict[type, tuple[Callable[..., Any], ...]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state, torch.equal),
    random.Random: (random.Random.getstate, random.Random.setstate, operator.eq),
    np.random.RandomState: (
        lambda each: each.get_state(legacy=False),
        np.random.RandomState.set_state,
        _same_state,
    ),
    np.random.BitGenerator: (
        operator.attrgetter("state"),
        lambda each, state: setattr(each, "state", state),
        _same_state,
    ),
}


@contextlib.contextmanager
def restoring(*roots: object, generators: bool = True) -> Iterator[None]:
    """On leaving, all that can be reached from `roots` is as it was, and so are the random `generators`."""
    snapshot = Snapshot(list(roots))
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot.restore)
        if generators:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(torch.random.fork_rng(devices=sorted(snapshot.gpus)))
        with _SavingParameters(snapshot):
            yield


class Snapshot:
    """Objects as they were, each with a way to tell whether it has changed, and one to put it back.

    Memory that is as an `earlier` snapshot found it is not copied again.
    """

    def __init__(self, roots: list[Any], earlier: "Snapshot | None" = None) -> None:
        self._saved: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._tables: list[tuple[Any, Any, list[tuple[Any, Any]]]] = []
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
            for base, table, items in self._tables:
                if not _same_items(base.items(table), items):
                    base.clear(table)
                    for key, item in items:
                        base.__setitem__(table, key, item)
            for is_same, put_back in self._saved:
                if not is_same():
                    put_back()

    def has_changed(self, ignored: Container[object]) -> bool:
        """Whether `restore` would do anything, other than to entries with the `ignored` keys."""

        def rest(items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
            return [item for item in list(items) if item[0] not in ignored]

        tables = (_same_items(rest(base.items(table)), rest(items)) for base, table, items in self._tables)
        return not all(tables) or not all(is_same() for is_same, _ in self._saved)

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
        self._saved += [(table.is_same, table.restore) for table in named.tables]

    def save_memory(self, storage: torch.UntypedStorage) -> None:
        with torch.inference_mode(False):
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        saved = self._earlier.get(storage.data_ptr())
        if saved is None or not torch.equal(data.cpu(), saved):
            saved = data.to("cpu", copy=True)
        self._copies[storage.data_ptr()] = saved
        self._saved.append((lambda: torch.equal(data.cpu(), saved), lambda: data.copy_(saved)))

    def _save(self, value: Any) -> list[Any]:
        """Saves what `value` holds besides attributes, and gives the objects among that."""
        cls = type(value)
        if table := next((base for base in _TABLES if issubclass(cls, base)), None):
            items = list(table.items(value))
            self._tables.append((table, value, items))
            return [item for _, item in items]
        if base := next((base for base in _COLLECTIONS if issubclass(cls, base)), None):
            return self._keep(
                lambda: list(base.__iter__(value)), functools.partial(_refill, base, value), _same
            )
        if issubclass(cls, tuple | frozenset):
            return list(value)
        if issubclass(cls, torch.Tensor):
            return self._save_tensor(value)
        if cls is torch.UntypedStorage:
            self.save_memory(value)
        elif issubclass(cls, np.ndarray) and value.flags.writeable and not issubclass(cls, np.memmap):
            self._keep(
                value.copy, functools.partial(np.copyto, value), lambda a, b: a.tobytes() == b.tobytes()
            )
        elif kind := next((kind for kind in _GENERATORS if issubclass(cls, kind)), None):
            read, write, same = _GENERATORS[kind]
            self._keep(functools.partial(read, value), functools.partial(write, value), same)
        elif issubclass(cls, np.random.Generator):
            return [value.bit_generator]
        elif cls is types.BuiltinMethodType:
            return [value.__self__]
        elif cls is types.CellType:
            return self._keep_slot(vars(cls)["cell_contents"], value)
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
            found += self._keep_slot(slot, value)
        return found

    def _keep(
        self, read: Callable[[], Any], write: Callable[[Any], object], same: Callable[..., bool]
    ) -> Any:
        saved = read()
        self._saved.append((lambda: same(read(), saved), lambda: write(saved)))
        return saved

    def _keep_slot(self, slot: Any, owner: object) -> list[Any]:
        read = functools.partial(_read_slot, slot, owner)
        return self._keep(read, functools.partial(_reset_slot, slot, owner), _same_slot) if read() else []

    def _save_tensor(self, tensor: torch.Tensor) -> list[torch.UntypedStorage]:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not plain or tensor.is_meta or tensor.is_nested:
            return []
        self.gpus |= {tensor.device.index} if tensor.is_cuda else set()
        data = tensor.data
        self._saved.append((lambda: _is_on(tensor, data), lambda: setattr(tensor, "data", data)))
        self._keep(lambda: tensor.requires_grad, tensor.requires_grad_, operator.eq)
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


def _same_items(now: Iterable[tuple[Any, Any]], before: Iterable[tuple[Any, Any]]) -> bool:
    return _same(list(itertools.chain(*now)), list(itertools.chain(*before)))


def _refill(base: Any, collection: Any, items: list[Any]) -> None:
    base.clear(collection)
    _COLLECTIONS[base](collection, items)


def _read_slot(slot: Any, owner: object) -> list[Any]:
    try:
        return [slot.__get__(owner)]
    except (AttributeError, ValueError):  # An empty slot or cell.
        return []


def _same_slot(now: list[Any], before: list[Any]) -> bool:
    # A class that is written in C makes a new number for each read.
    return _same(now, before) or (
        all(type(each) in _PLAIN for each in now + before) and repr(now) == repr(before)
    )


def _reset_slot(slot: Any, owner: object, held: list[Any]) -> None:
    # A slot of a class that is written in C may be read-only.
    with contextlib.suppress(AttributeError):
        slot.__set__(owner, *held)


def _is_on(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    return (tensor.device, tensor.dtype) == (data.device, data.dtype) and tensor.is_set_to(data)
