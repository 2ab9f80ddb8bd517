"""Reads the facts that a trace depends on from a live module, and notices cheaply when they may have changed.

A fact is written as Python, and is parsed and followed but never run:

    self.mlp.scale                    a value
    type(self.act)                    only the type of a value, or that there is none
    content(self.tables[0])           the bytes of a tensor that the trace took as a constant
    self.head.weight is self.embed.weight
    module('helpers').EPSILON
    self.gains[..., 0]                a dict's first value, whose key has no literal
"""

import ast
import enum
import functools
import hashlib
import importlib
import math
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from itertools import islice, repeat
from typing import Any

import torch

from aotc.ops.dispatch import dtype_name
from aotc.ops.stamps import dicts_stamp, with_stamp

ABSENT: Any = type("Absent", (), {})()
# Hooks are taken by position, since their keys count every hook that the process has ever registered.
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MEMBERS = ("_modules", "_parameters", "_buffers")


class Watch:
    """Every reference that reading some facts followed. While none has changed, no fact has."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._containers: dict[int, Any] = {}

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        """`table[key]`, or `ABSENT`."""
        return self._entries.setdefault((id(table), key), (table, key, dict.get(table, key, ABSENT)))[2]

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, or `ABSENT`."""
        return self._attributes.setdefault((id(owner), name), (owner, name, getattr(owner, name, ABSENT)))[2]

    def container(self, container: Any) -> None:
        """Watches a list's or set's items, or a dict's keys."""
        self._containers[id(container)] = container

    def checker(self) -> Callable[[], bool]:
        """A function that says whether all is as it is now. It runs on every call, so its loops are C's."""
        tables, keys, entries = zip(*self._entries.values(), ({}, "", ABSENT), strict=True)
        owners, names, values = zip(*self._attributes.values(), (None, "", ABSENT), strict=True)
        empty = [container for container in self._containers.values() if not container]
        containers = [container for container in self._containers.values() if container]
        contents = list(map(tuple, containers))

        same_entries = with_stamp(
            functools.partial(dicts_stamp, list({id(table): table for table in tables}.values())),
            lambda: all(map(operator.is_, map(dict.get, tables, keys, repeat(ABSENT)), entries)),
        )

        def unchanged() -> bool:
            try:
                return (
                    same_entries()
                    and all(map(operator.is_, map(getattr, owners, names, repeat(ABSENT)), values))
                    and not any(empty)
                    and list(map(tuple, containers)) == contents
                )
            except (RuntimeError, ValueError):  # A tensor or array in a list was replaced by another.
                return False

        return unchanged


def read_fact(fact: str, root: Any, watch: Watch) -> Any:
    """What `fact` is for the module or function `root`, as JSON data."""
    node = _parse(fact)
    if isinstance(node, ast.Compare):
        return _follow(node.left, root, watch) is _follow(node.comparators[0], root, watch)
    form = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    value = _follow(node.args[0] if form in ("type", "content") else node, root, watch)
    if value is ABSENT:
        return "not set"
    if form == "type":
        return watch.attribute(value, "__class__").__qualname__
    if form == "content" and isinstance(value, torch.Tensor):
        watch.attribute(value, "_version" if not value.is_inference() else "dtype")
        return f"{_describe(value, watch)} with content {tensor_digest(value)}"
    return _describe(value, watch)


def follow(path: str, root: Any, watch: Watch | None = None) -> Any:
    """The object at a path such as `self.layers._modules['0'].weight`, or `ABSENT`."""
    return _follow(_parse(path), root, watch or Watch())


def member(root: Any, name: str, watch: Watch) -> Any:
    """The submodule or tensor with a dotted name such as `layers.0.weight`, or `ABSENT`."""
    for part in filter(None, name.split(".")):
        root = ABSENT if root is ABSENT else _attribute(root, part, watch)
    return root


def tensor_digest(tensor: torch.Tensor) -> str:
    """A short hash of a tensor's values."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    data = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data).hexdigest()[:16]


def is_library(module_name: str | None) -> bool:
    """Whether a Python module is torch's, Python's or aotc's own, which their versions stand for."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "aotc") or package in sys.stdlib_module_names


@functools.lru_cache(maxsize=1 << 14)
def _parse(text: str) -> Any:
    return ast.parse(text, mode="eval").body


def _follow(node: Any, root: Any, watch: Watch) -> Any:
    if isinstance(node, ast.Name):
        return root
    if isinstance(node, ast.Call):
        try:
            return importlib.import_module(ast.literal_eval(node.args[0]))
        except ImportError:
            return ABSENT
    owner = _follow(node.value, root, watch)
    if owner is ABSENT:
        return ABSENT
    if isinstance(node, ast.Attribute):
        return _attribute(owner, node.attr, watch)
    key = ast.literal_eval(node.slice)
    if isinstance(owner, dict):
        if isinstance(key, tuple) and key[:1] == (...,):
            watch.container(owner)
            key = next(islice(dict.keys(owner), key[1], None), ABSENT)
        return _entry(owner, key, watch)
    if isinstance(owner, list | deque):
        watch.container(owner)
    try:
        return owner[key]
    except (LookupError, TypeError):
        return ABSENT


def _attribute(owner: Any, name: str, watch: Watch) -> Any:
    own = getattr(owner, "__dict__", None)
    if name == "__dict__" or isinstance(owner, type) or not isinstance(own, dict):
        return own if name == "__dict__" else watch.attribute(owner, name)
    members = [own[table] for table in _MEMBERS] if isinstance(owner, torch.nn.Module) else []
    for table in members:
        if name in table:
            return watch.entry(table, name)
    value = _entry(own, name, watch)
    if name.endswith(HOOKS) and isinstance(value, dict):
        watch.container(value)
        return tuple(value.values())
    if value is not ABSENT:
        return value
    # A method is taken from the class, because each read from the instance makes a new object.
    method = watch.attribute(type(owner), name)
    return method if isinstance(method, types.FunctionType) else watch.attribute(owner, name)


def _entry(table: dict[Any, Any], key: Any, watch: Watch) -> Any:
    # An attached module's forward is aotc's, and stands for whatever was there before.
    value = watch.entry(table, key)
    return getattr(value, "displaced", value) if key == "forward" else value


def _describe(value: Any, watch: Watch) -> Any:
    if isinstance(value, enum.Enum | torch.dtype | torch.device | bytes | complex | slice | range):
        return str(value) if not isinstance(value, bytes) else hashlib.sha256(value).hexdigest()[:16]
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return _describe(value.item(), watch)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, tuple | list | deque | dict | set | frozenset):
        if not isinstance(value, tuple | frozenset):
            watch.container(value)
        items = [_describe(item, watch) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, types.MethodType):
        return _describe(value.__func__, watch)
    if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__")):
        return f"{value.__qualname__} with code {_code_digest(watch.attribute(value, '__code__'))}"
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return f"{value.dtype}{list(value.shape)} with content {_describe(value.tobytes(), watch)}"
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__qualname__


@functools.lru_cache(maxsize=1 << 12)
def _code_digest(code: types.CodeType) -> str:
    """A hash of what a function does, whichever file and line it is at."""

    def plain(constant: Any) -> str:
        if isinstance(constant, types.CodeType):
            return _code_digest(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    parts = (code.co_code, code.co_names, code.co_varnames, [plain(c) for c in code.co_consts])
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
