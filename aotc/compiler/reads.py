"""Turns Dynamo's guards, which say what a trace read, into facts that can be checked without Dynamo."""

import ast
import keyword
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from aotc.compiler.dynamo import Export
from aotc.ops.facts import ABSENT, HOOKS, follow, is_library

_BY_TYPE = {"TYPE_MATCH", "HASATTR", "NN_MODULE", "WEAKREF_ALIVE", "NOT_NONE_MATCH", "DUPLICATE_INPUT"}
# torch's own bookkeeping, and code, which a function's own fact covers.
_IDLE = re.compile(
    r"\b((_global)?_(backward(_pre)?_hooks|forward(_pre)?_hooks_(with_kwargs|always_called))"
    r"|_non_persistent_buffers_set|__code__)\b"
)
_GLOBAL_HOOKS = [f"module('torch.nn.modules.module')._global_forward{w}_hooks" for w in ("", "_pre")]


def facts_read(export: Export, root: Any, live: Collection[int]) -> set[str]:
    """What the trace of `root` depended on. `live` holds the ids of tensors that are read on each call."""
    paths = _Paths(export, root)
    found = [("self", False), *paths.guarded()]
    if isinstance(root, torch.nn.Module):
        found.append(("self.forward", False))
    # Globals are reached through a function that has them, since a module may be imported under any name.
    paths.learn_globals([path for path, _ in found])
    facts, first = set(), dict[int, str]()
    for path, by_type in sorted({*found, *paths.guarded()}, key=lambda item: (len(item[0]), item)):
        value = follow(path, root)
        if _is_idle(path, root):
            continue
        if isinstance(value, torch.nn.Module | torch.Tensor) and first.setdefault(id(value), path) != path:
            facts.add(f"{path} is {first[id(value)]}")
        if isinstance(value, torch.nn.Module):
            facts.add(f"type({path})")
            if value is not root:
                facts |= {f"{path}._forward_hooks", f"{path}._forward_pre_hooks", *_GLOBAL_HOOKS}
        elif isinstance(value, torch.Tensor):
            facts.add(path if id(value) in live else f"content({path})")
        elif not path.endswith(("._modules", "._parameters", "._buffers")) or not by_type:
            facts.add(f"type({path})" if by_type else path)
    return facts


def _is_idle(path: str, root: Any) -> bool:
    owner, _, name = path.rpartition(".")
    if name == "training" and isinstance(root, torch.nn.Module):
        # Each call checks the mode of every module in the root.
        return any(module is follow(owner, root) for module in root.modules())
    # Which names a file defines is no matter: each one that was read has a fact.
    return name == "__globals__" or bool(_IDLE.search(path))


class _Paths:
    """Rewrites the names of guards, which are Python in terms of Dynamo's own frame, in terms of `self`."""

    def __init__(self, export: Export, root: Any) -> None:
        self._export, self._root = export, root
        self._globals: dict[int, str] = {}

    def learn_globals(self, paths: list[str]) -> None:
        for path in sorted(paths, key=lambda path: (len(path), path)):
            function = follow(path, self._root)
            if path.startswith("self") and isinstance(function, types.FunctionType):
                self._globals.setdefault(id(function.__globals__), f"{path}.__globals__")

    def guarded(self) -> Iterator[tuple[str, bool]]:
        """Each path that a guard names, and whether only its type matters."""
        for guard in self._export.guards:
            try:
                path = self._path(ast.parse(guard.name, mode="eval").body)
            except SyntaxError:
                continue
            if path is None or path.startswith("#"):
                continue
            kind, options = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
            if "attr" in options:
                inner = self._attribute(path, options["attr"])
                yield from [(inner, kind == "HASATTR")] if inner else []
            elif kind.startswith("DICT_") and "CONTAINS" in kind and _is_literal(options.get("key")):
                yield self._item(path, options["key"]), True
            else:
                yield path, kind in _BY_TYPE

    def _path(self, node: Any) -> str | None:
        """A path from `self` or from a module. One that starts with `#` has not reached either yet."""
        if isinstance(node, ast.Name):
            return f"#{node.id}"
        if isinstance(node, ast.Call):
            inner = self._path(node.args[0]) if node.args else None
            return inner and f"{inner}.__class__" if ast.unparse(node.func) == "type" else inner
        owner = self._path(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else None
        if owner is None:
            return None
        if isinstance(node, ast.Attribute):
            return self._attribute(owner, node.attr)
        if "dict.keys(" in ast.unparse(node.value).partition("[")[0]:
            return owner  # One of a dict's keys, which are compared all together.
        if owner.endswith(HOOKS):
            return self._hook(owner, node.slice)
        key = self._key(owner, node.slice)
        if owner == "#G":
            return self._scope(self._export.scope.get(key))
        return owner if key is ABSENT else self._item(owner, key)

    def _hook(self, table: str, key: Any) -> str:
        if isinstance(key, ast.Subscript):
            return f"{table}[{ast.literal_eval(key.slice)}]"
        owner, _, name = table.rpartition(".")
        return f"{table}[{list(getattr(follow(owner, self._root), name)).index(ast.literal_eval(key))}]"

    def _key(self, owner: str, node: Any) -> Any:
        if isinstance(node, ast.Subscript) and not owner.startswith("#"):
            # `d[list(dict.keys(d))[i]]`
            key = list(follow(owner, self._root))[ast.literal_eval(node.slice)]
            return key if _is_literal(key) else (..., ast.literal_eval(node.slice))
        try:
            return ast.literal_eval(node)
        except ValueError:
            return ABSENT

    def _scope(self, scope: Any) -> str | None:
        names = vars(scope) if isinstance(scope, types.ModuleType) else scope
        if not isinstance(names, dict) or (
            is_library(names.get("__name__")) and scope is not sys.modules["os"]
        ):
            return None
        name = names.get("__name__")
        importable = (
            f"module({name!r})" if getattr(sys.modules.get(name or ""), "__dict__", None) is names else None
        )
        return self._globals.get(id(names), importable)

    def _attribute(self, owner: str, name: str) -> str | None:
        if owner.startswith("#"):
            return "self" if name == "root" and owner.startswith("#L") else owner
        if owner.endswith(".__globals__"):
            return f"{owner}[{name!r}]"
        value = follow(owner, self._root)
        if isinstance(value, types.ModuleType) and is_library(value.__name__) and name != "environ":
            return None
        if isinstance(value, types.FunctionType) and value.__module__.startswith("torch"):
            return None
        if name == "__func__" and isinstance(value, types.FunctionType):
            return owner
        if isinstance(value, torch.Tensor):
            return None
        return f"{owner}.{name}" if _is_name(name) else f"{owner}.__dict__[{name!r}]"

    def _item(self, owner: str, key: Any) -> str:
        if owner.startswith("#"):
            return "self" if key == "root" and owner.startswith("#L") else owner
        text = repr(key).replace("Ellipsis", "...") if isinstance(key, tuple) else repr(key)
        holder, _, table = owner.rpartition(".")
        is_member = table in ("_modules", "_parameters", "_buffers") and key in follow(owner, self._root)
        is_static = table == "__dict__" and isinstance(follow(holder, self._root), type)
        return f"{holder}.{key}" if (is_member or is_static) and _is_name(key) else f"{owner}[{text}]"


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


def _is_literal(key: Any) -> bool:
    return type(key) in (str, bytes, int, bool)
