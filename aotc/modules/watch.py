"""Remembers each reference that reading some facts followed, and notices cheaply when one has changed."""

import functools
import gc
import operator
from collections.abc import Callable
from itertools import chain, compress, repeat
from typing import Any

import torch

from aotc.modules.stamps import dict_versions

ABSENT: Any = type("Absent", (), {})()
_IMMUTABLE_TYPE = 1 << 8


class Watch:
    """Every reference that reading some facts followed. While none has changed, no fact has.

    `strings` holds each string that was read, by its digest, and `tensors` each tensor, by its id.
    """

    def __init__(self) -> None:
        self.strings: dict[str, str] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        # Many facts start with the same steps, and these two keep what was found there.
        self.followed: dict[tuple[int, str, bool], tuple[Any, Any]] = {}
        self.keys_by_digest: dict[int, dict[str, Any]] = {}
        self._tables: dict[int, _Table] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._computed: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._instances: dict[int, Any] = {}
        self._holders: dict[int, Any] = {}
        self._containers: dict[int, Any] = {}
        self._inherited: dict[tuple[type, str], Any] = {}

    def entry(self, table: dict[Any, Any], key: object) -> Any:
        """`table[key]`, or `ABSENT`."""
        return self._table(table).entries.setdefault(key, dict.get(table, key, ABSENT))

    def attribute(self, owner: object, name: str) -> Any:
        """`owner.name`, or `ABSENT`."""
        value = getattr(owner, name, ABSENT)
        # A getter may make a new object on each read.
        watched = self._attributes if getattr(owner, name, ABSENT) is value else self._computed
        return watched.setdefault((id(owner), name), (owner, name, value))[2]

    def class_of(self, value: object) -> type:
        """`type(value)`."""
        if not is_fixed(type(value)):
            self._instances[id(value)] = value
        return type(value)

    def namespace(self, owner: object) -> dict[str, Any]:
        """`vars(owner)`, of an object that may be given another `__dict__`."""
        self._holders[id(owner)] = owner
        return object.__getattribute__(owner, "__dict__")

    def inherited(self, cls: type, name: str) -> Any:
        """What `cls` or its nearest base defines under `name`, or `ABSENT`."""
        if (cls, name) not in self._inherited:
            found = (
                vars(base).get(name, ABSENT) if is_fixed(base) else self.entry(proxied(vars(base)), name)
                for base in cls.__mro__
            )
            self._inherited[cls, name] = next((value for value in found if value is not ABSENT), ABSENT)
        return self._inherited[cls, name]

    def container(self, container: object) -> None:
        """Watches a list's or set's items, or a dict's keys."""
        # An OrderedDict can be reordered with no new version.
        if type(container) is dict:
            self._table(container).keys = tuple(container)
        else:
            self._containers[id(container)] = container

    def checker(self) -> Callable[[], bool]:
        """A function that says whether all is as it is now. It runs on every call, so its loops are C's."""
        tables = list(self._tables.values())
        dicts = [table.dict for table in tables]
        versions = [None] * len(dicts)
        instances = list(self._instances.values())
        classes = list(map(type, instances))
        empty = [container for container in self._containers.values() if not container]
        rarer = self._rarer_checks()

        def unchanged() -> bool:
            nonlocal versions
            # Taken first, so that a change made during the check is seen by the next call.
            now = dict_versions(dicts)
            if now != versions:
                if not all(map(_Table.holds, compress(tables, map(operator.ne, now, versions)))):
                    return False
                versions = now
            if list(map(type, instances)) != classes or any(empty):
                return False
            return not rarer or all(map(operator.call, rarer))

        return unchanged

    def _table(self, table: dict[Any, Any]) -> "_Table":
        if id(table) not in self._tables:
            self._tables[id(table)] = _Table(table)
        return self._tables[id(table)]

    def _rarer_checks(self) -> list[Callable[[], bool]]:
        """A check for each kind of reference that a module may have none of."""
        checks: list[Callable[[], bool]] = []
        if self._attributes:
            owners, names, values = zip(*self._attributes.values(), strict=True)
            checks.append(lambda: all(map(operator.is_, map(getattr, owners, names, repeat(ABSENT)), values)))
        if holders := list(self._holders.values()):
            read = functools.partial(map, object.__getattribute__, holders, ["__dict__"] * len(holders))
            namespaces = list(read())
            checks.append(lambda: all(map(operator.is_, read(), namespaces)))
        if containers := [container for container in self._containers.values() if container]:
            # By identity, since items that are equal may differ in what the trace read of them.
            lengths, items = list(map(len, containers)), list(chain(*containers))
            checks.append(
                lambda: (
                    list(map(len, containers)) == lengths
                    and all(map(operator.is_, chain(*containers), items))
                )
            )
        return checks + [functools.partial(_computes, *each) for each in self._computed.values()]


class _Table:
    """A dict, the entries that were read of it, and its keys if they were read too."""

    def __init__(self, table: dict[Any, Any]) -> None:
        self.dict = table
        self.entries: dict[Any, Any] = {}
        self.keys: tuple[Any, ...] | None = None

    def holds(self) -> bool:
        found = map(dict.get, repeat(self.dict), self.entries, repeat(ABSENT))
        if not all(map(operator.is_, found, self.entries.values())):
            return False
        keys = self.keys
        return keys is None or (len(keys) == len(self.dict) and all(map(operator.is_, self.dict, keys)))


def is_fixed(cls: type) -> bool:
    """Whether a class is one of C's, which cannot be changed."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE)


def proxied(proxy: object) -> Any:
    """The mapping behind a `mappingproxy`. Python has no other way to it, and only it has a version."""
    return gc.get_referents(proxy)[0]


def _computes(owner: object, name: str, value: object) -> bool:
    now = getattr(owner, name, ABSENT)
    return type(now) is type(value) and not hasattr(now, "shape") and bool(now == value)
