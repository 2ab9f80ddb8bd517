"""Turns each read of a trace into a fact that can be checked without Dynamo, or refuses the trace."""

import contextlib
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from aotc.compiler.trace.compat.records import Read, Reads
from aotc.compiler.trace.compat.watching import is_unguarded
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.reads.source_paths import NoPath, SourcePaths, is_in_library, is_internal
from aotc.modules.facts import path_name
from aotc.modules.paths import HOOKS, MEMBERS, stored_attribute
from aotc.modules.values import CONTAINERS, describe_value, is_constant, is_library, is_users
from aotc.modules.watch import ABSENT, Watch

# Guards that ask no more of an object than its class. Any other is taken to depend on its whole value.
_BY_CLASS = {"VALUE", "TYPE_MATCH", "NN_MODULE", "WEAKREF_ALIVE", "NOT_NONE_MATCH", "DUPLICATE_INPUT"}
# torch's own bookkeeping.
_IDLE = re.compile(
    r"\b((_global)?_(backward(_pre)?_hooks|forward(_pre)?_hooks_(with_kwargs|always_called))"
    r"|_non_persistent_buffers_set)\b"
)
_GLOBAL_HOOKS = [f"module('torch.nn.modules.module')._global{hooks}" for hooks in HOOKS]


class FactFinder:
    """`found` are the facts of one trace of `root`, and `tensors` the path of each tensor, by its id."""

    def __init__(self, root: object, reads: Reads, code: list[types.CodeType]) -> None:
        self.found: set[str] = set(reads.questions)
        self.tensors: dict[int, str] = {}
        self._root, self._paths = root, SourcePaths(root, reads, code)
        self._modules = set(root.modules()) if isinstance(root, torch.nn.Module) else set()
        self._first: dict[int, str] = {}
        self._taken: set[str] = set()
        self._take("self")
        if isinstance(root, torch.nn.Module):
            self._take("self.forward")
        for read in reads.reads:
            try:
                self._note(read)
            except NoPath as error:
                if not is_in_library(error.args[0]):
                    raise self._unchecked(error.args[0]) from None
        for cls, name in dict.fromkeys(reads.inherited):
            self._inherited(cls, name)
        for name in sorted(reads.tensor_attributes):
            self._tensor_attribute(name)
        if isinstance(root, torch.nn.Module):
            self._aliases(root)

    def _aliases(self, root: torch.nn.Module) -> None:
        """A program takes a weight by its name in the root, even if the code reached it in another way."""
        named: dict[int, list[str]] = {}
        for listing in (root.named_parameters, root.named_buffers):
            for name, tensor in listing(remove_duplicate=False):
                if id(tensor) in self.tensors:
                    path = functools.reduce(self._paths.attribute, name.split("."), "self")  # type: ignore[arg-type]
                    named.setdefault(id(tensor), []).append(path)
        for key, paths in named.items():
            for path in [] if self.tensors[key] in paths else paths:
                self._same(self.tensors[key], path)

    def _unchecked(self, path: str) -> TraceError:
        return TraceError(f"it reads {path_name(path, self._root)} in a way that cannot be checked")

    def _add(self, form: str, path: str) -> None:
        owner, _, name = path.rpartition(".")
        if name == "training" and any(module is self._paths.value(owner) for module in self._modules):
            return  # Each call checks the mode of every module in the root.
        # Which names a file defines is no matter: each one that was read has a fact.
        if not is_internal(path) and not _IDLE.search(path) and name != "__globals__":
            self.found.add(f"{form}({path})")

    def _same(self, path: str, other: str) -> None:
        if path != other and not is_internal(path) and not is_internal(other):
            self.found.add(f"{path} is {other}")

    def _note(self, read: Read) -> None:
        path = self._paths.path(read.source)
        if path is None:
            return
        if is_unguarded(read.source) and _is_code(self._paths.value(path)):
            return  # Which of its own functions the standard library calls differs between patch releases.
        if read.kind == "VALUE":
            self._check_leads_to(path, read.detail)
        if read.kind in ("SAME", "IS"):
            other = self._paths.path(read.detail)
            if other and not _is_plain(self._paths.value(path)) and not _is_plain(self._paths.value(other)):
                self._same(path, other)
        elif read.kind in ("ATTRIBUTE", "HASATTR"):
            self._attribute(path, read.detail, may_be_missing=read.kind == "HASATTR")
        elif read.kind == "KEY":
            self._key(path, read.detail)
        elif read.kind == "KEYS":
            if isinstance(self._paths.value(path), dict):
                self._add("value", path)
        elif path.endswith(", 'key']") and is_constant(self._paths.value(path)):
            # Dynamo finds a key by its position, which matters only if all the keys were read.
            self._key(path.rpartition("[")[0], self._paths.value(path))
        else:
            self._take(path)
            if read.kind not in _BY_CLASS:
                self._take_whole(path)

    def _check_leads_to(self, path: str, read: object) -> None:
        """Raises unless a path leads to what the trace had from it. Dynamo patches torch for a while."""
        found = self._paths.value(path)
        if found is read or is_in_library(path) or path.endswith((*HOOKS, "__globals__")):
            return
        if describe_value(found, Watch()) != describe_value(read, Watch()) and not _is_dynamos(read):
            raise self._unchecked(path)

    def _take(self, path: str) -> None:
        """Adds what a trace knows of any value that it has."""
        if path in self._taken:
            return
        self._taken.add(path)
        value = self._paths.value(path)
        if _is_dynamos(value) or (isinstance(value, dict) and path.endswith(MEMBERS)):
            return
        if is_users(value):
            self._same(f"{path}.__globals__", self._paths.globals_of(path))
            # Dynamo may take a default for a constant of the code.
            if value.__defaults__:
                self._add("value", f"{path}.__defaults__")
        if isinstance(value, torch.Tensor) and not is_internal(path):
            self.tensors.setdefault(id(value), path)
        if isinstance(value, torch.Tensor | torch.nn.Module) or _is_users_class(value):
            self._same(path, self._first.setdefault(id(value), path))
        if is_constant(value) or (
            isinstance(value, (torch.Tensor, *CONTAINERS)) and not isinstance(value, dict)
        ):
            self._add("value", path)
        else:
            self._add("class_of", path)
        if _is_users_class(type(value)):
            # Dynamo reads a class once, through the first of its instances.
            self._same(f"{path}.__class__", self._first.setdefault(id(type(value)), f"{path}.__class__"))
        if isinstance(value, torch.nn.Module) and path != "self":
            self.found |= {f"value({each})" for each in _GLOBAL_HOOKS}
            for name in (*HOOKS, "__call__"):
                self._add("value", f"{path}.{name}")

    def _take_whole(self, path: str) -> None:
        value = self._paths.value(path)
        if is_internal(path) or value is ABSENT or type(value) is object or _is_dynamos(value):
            return
        if is_constant(value) or isinstance(value, (torch.Tensor, types.MappingProxyType, *CONTAINERS)):
            self._add("value", path)
        elif not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
            raise NoPath(path)
        elif not isinstance(value, torch.nn.Module):
            # An autocast object keeps in `prev` the state that it will put back.
            for name in [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]:
                if not name.startswith("prev") and (inner := self._paths.attribute(path, name)):
                    self._add("value", inner)

    def _attribute(self, owner: str, name: str, may_be_missing: bool) -> None:
        holder, path = self._paths.value(owner), self._paths.attribute(owner, name)
        if path is None or holder is ABSENT or name in ("__class__", "__dict__") or owner.endswith(HOOKS):
            return
        if isinstance(holder, torch.Tensor) and name in ("requires_grad", "grad"):
            self._add("value", path)
        elif not _is_plain(holder) and type(holder) not in CONTAINERS:
            value = self._paths.value(path)
            is_stored = not isinstance(holder, type) and stored_attribute(holder, name, Watch()) is not ABSENT
            if value is ABSENT or (is_constant(value) and not is_stored):
                self._take(path)
            elif (may_be_missing or not is_stored) and path.endswith(f".{name}"):
                self._add("place_of", path)
        elif not path.endswith(f".{name}"):
            self._add("class_of", path)

    def _key(self, owner: str, key: object) -> None:
        path = self._paths.item(owner, key)
        if path is None:
            self._add("value", owner)
        else:
            self._add("class_of", path)

    def _inherited(self, cls: type, name: str) -> None:
        """Covers a class that has no source, such as an argument's."""
        value = inspect.getattr_static(cls, name, None)
        parts = list(_users_parts(value))
        if id(cls) in self._first or is_library(cls.__module__) or not parts:
            return
        path = self._paths.class_path(cls)
        if path is None:
            raise self._unchecked(f"{cls.__qualname__}.{name}")
        for part in parts:
            self._take(f"{path}.{name}{part}")

    def _tensor_attribute(self, name: str) -> None:
        if is_users(getattr(torch.Tensor, name, None)):
            raise TraceError(f"it calls Tensor.{name}, which is patched with code that a trace cannot see")
        if callable(getattr(torch.Tensor, name, None)):
            self._add("value", f"module('torch').Tensor.{name}")


def _users_parts(value: Any) -> Iterator[str]:
    """The steps from a class's attribute to the code or the constant that it stands for."""
    with contextlib.suppress(AttributeError):
        if is_users(value.fget):
            yield ".fget"
    if is_users(getattr(value, "__func__", value)) or (value is not None and _is_plain(value)):
        yield ""


def _is_code(value: object) -> bool:
    return (callable(value) or isinstance(value, types.ModuleType)) and not is_users(value)


def _is_plain(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, complex, str, bytes)


def _is_users_class(value: object) -> bool:
    return isinstance(value, type) and not is_library(value.__module__)


def _is_dynamos(value: object) -> bool:
    """Whether Dynamo put this function in the place of one of torch's, as a process that serves will not."""
    return isinstance(value, types.FunctionType) and "torch._dynamo" in value.__globals__.get("__name__", "")
