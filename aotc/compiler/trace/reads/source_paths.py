"""Rewrites Dynamo's sources, which are Python in terms of its own frame, as paths from the traced module."""

import keyword
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from aotc.compiler.trace.compat.records import Reads, Source
from aotc.modules.paths import HOOKS, MEMBERS, follow
from aotc.modules.values import is_constant, is_library, is_users, key_digest
from aotc.modules.watch import ABSENT, Watch, proxied

# Stands for any place in the tracer's own frame, from which the module has not been reached yet.
_FRAME = "#"
_NAMESPACES = (*MEMBERS, "__dict__", "__globals__", "__kwdefaults__", "__dataclass_fields__", "keywords")
_LIBRARY_ROOT = re.compile(r"module\('([\w.]+)'\)\.?(\w*)")


class NoPath(Exception):
    """A source for which there is no path. Its argument is the path that leads nearest."""


class SourcePaths:
    """Gives the path of each source of one trace of `root`, which ran `code`."""

    def __init__(self, root: object, reads: Reads, code: Iterable[types.CodeType]) -> None:
        self._root, self._scope = root, reads.scope
        self._taken = {read.source.name: read.detail for read in reads.reads if read.kind == "VALUE"}
        self._spelled = {text for each in code for text in _strings(each.co_consts) if text.isidentifier()}
        self._watch = Watch()
        self._paths: dict[str, str | None] = {}
        self._values: dict[str, Any] = {}
        self._globals: dict[int, str] = {}

    def value(self, path: str) -> Any:
        """The object at a path, or `ABSENT`."""
        if path not in self._values:
            self._values[path] = follow(path, self._root, self._watch)
        return self._values[path]

    def path(self, source: Source) -> str | None:
        """Where a source is, or `None` if it is the tracer's own, or a part of what has a fact as a whole."""
        path = self._source(source)
        return None if path == _FRAME else path

    def globals_of(self, path: str) -> str:
        """The path to the globals of the function at `path`.

        Globals are reached through a function that has them, since a file may be imported under any name.
        """
        return self._globals.setdefault(id(self.value(path).__globals__), f"{path}.__globals__")

    def class_path(self, cls: type) -> str | None:
        """The path to a class by its name, if it has one."""
        path = self._namespace(sys.modules.get(cls.__module__), must_be_found=False)
        for name in cls.__qualname__.split("."):
            path = path and self.attribute(path, name)
        return path if path and self.value(path) is cls else None

    def attribute(self, owner: str, name: str) -> str | None:
        """The path to an attribute, or `None` if the owner's own fact covers it."""
        if owner.endswith(".__globals__"):
            return owner if name == "__dict__" else f"{owner}[{name!r}]"
        value = self.value(owner)
        if isinstance(value, types.FunctionType):
            if name in ("__func__", "__self__"):  # A path leads to a method's function.
                return owner if name == "__func__" else owner.rpartition(".")[0]
            is_settled = not is_users(value) and (is_in_library(owner) or name.endswith("defaults__"))
            if is_settled or name in ("__code__", "__annotations__"):
                return None
        if isinstance(value, torch.Tensor) and hasattr(torch.Tensor, name):
            return f"{owner}.{name}" if name in ("requires_grad", "grad") else None
        return f"{owner}.{name}" if _is_name(name) else self._unusual_attribute(owner, name)

    def item(self, owner: str, key: Any) -> str | None:
        """The path to an item, or `None` if only a list of all the keys can say that it is missing."""
        table, (holder, _, name) = self.value(owner), owner.rpartition(".")
        if isinstance(table, types.ModuleType):  # Dynamo has Python's builtins as a dict.
            return self.attribute(owner, key)
        if name.endswith(HOOKS):
            keys = list(getattr(self.value(holder), name))
            return f"{owner}[{keys.index(key)}]" if key in keys else None
        if name in MEMBERS and key in table and _is_name(key):
            return f"{holder}.{key}"
        text = key.decode(errors="replace") if type(key) is bytes else key
        if type(key) in (int, bool, type(None)) or (
            type(text) is str and (name in _NAMESPACES or text in self._spelled)
        ):
            return f"{owner}[{key!r}]"
        table = proxied(table) if isinstance(table, types.MappingProxyType) else table
        if not isinstance(table, dict):
            return None
        # A key is data, unless the code spells it as a name.
        if type(text) is str or isinstance(key, type) or (is_constant(key) and key in dict.keys(table)):
            path = f"{owner}[..., {key_digest(key, self._watch)!r}]"
            if self.value(path) is dict.get(table, key, ABSENT):
                return path
        keys = list(dict.keys(table))
        return f"{owner}[..., {keys.index(key)}]" if key in keys else None

    def _unusual_attribute(self, owner: str, name: str) -> str:
        value = self.value(owner)
        tables = [table for table in MEMBERS if name in getattr(value, "__dict__", {}).get(table, ())]
        return f"{owner}.{tables[0] if tables else '__dict__'}[{name!r}]"

    def _source(self, source: Source) -> str | None:
        if source.name not in self._paths:
            base = getattr(source, "base", None)
            self._paths[source.name] = self._from_base(source, base) if base else self._start(source.name)
        return self._paths[source.name]

    def _from_base(self, source: Source, base: Source) -> str | None:
        owner, step = self._source(base), source.name.replace(base.name, "_")
        if owner != _FRAME:
            return owner and self._step(step, owner, source)
        is_root = step == "_.root" or (step == "_['root']" and base.name.endswith("._modules"))
        return "self" if is_root else _FRAME

    def _start(self, name: str) -> str | None:
        if found := re.fullmatch(r"G\['(.*)'\]", name):
            return self._namespace(self._scope.get(found[1]), must_be_found=True)
        if found := re.fullmatch(r"__import__\('(.*)'\)", name):
            return self._namespace(sys.modules[found[1]], must_be_found=True)
        return _FRAME if name.startswith("L[") else None

    def _namespace(self, scope: object, must_be_found: bool) -> str | None:
        names = vars(scope) if isinstance(scope, types.ModuleType) else scope
        if not isinstance(names, dict):
            return None
        if id(names) in self._globals:
            return self._globals[id(names)]
        name = names.get("__name__")
        if getattr(sys.modules.get(name or ""), "__dict__", None) is names:
            return f"module({name!r})"
        if must_be_found and not str(name).startswith("namedtuple_"):
            raise NoPath(f"the globals of {name}")
        return None

    def _step(self, step: str, owner: str, source: Any) -> str | None:
        """The path one step on from `owner`, which is `_` in `step`."""
        value = self.value(owner)
        # The second is the mapping behind a proxy, which a path goes through by itself.
        if step in ("_", "__import__('gc').get_referents(_)[0]"):
            return owner
        if isinstance(value, types.ModuleType) and is_library(value.__name__):
            owner = f"module({value.__name__!r})" if sys.modules.get(value.__name__) is value else owner
        if found := re.fullmatch(r"_\.(\w+)|(?:getattr|object.__getattribute__)\(_, '(.*)'\)", step):
            path = self.attribute(owner, found[1] or found[2])
            return f"{path}[...]" if path and self._was_computed(path, source) else path
        if found := re.fullmatch(r"_\.(\w+)\[(\d+|'\w+')\]", step):  # A default of a function.
            defaults = self.attribute(owner, found[1])
            return defaults and f"{defaults}[{found[2]}]"
        if step in ("type(_)", "dict(_.__dict__)"):
            return self.attribute(owner, "__class__" if step == "type(_)" else "__dict__")
        if step == "_()":
            return f"{owner}()"
        if found := re.search(r"list\(dict.keys\(_\)\)\[(\d+)\]", step):
            return self._by_position(owner, int(found[1]), is_key=found[0] == step)
        is_item = re.fullmatch(r"_\[.*\]|(dict|list).__getitem__\(_, .*\)", step) and not _is_slice(source)
        if is_item and (path := self.item(owner, source.index)):
            return path
        if isinstance(value, torch.Tensor) or re.match("___(dataclass|namedtuple)_fields", step):
            return None
        if is_constant(value) or (isinstance(value, set | list) and all(map(is_constant, value))):
            return None
        raise NoPath(owner)

    def _was_computed(self, path: str, source: Source) -> bool:
        """Whether Dynamo ran a property or a `__getattr__` for real, as torch 2.11 does for some classes."""
        stored, taken = self.value(path), self._taken.get(source.name, ABSENT)
        if taken is ABSENT or stored is taken or path.endswith("]"):
            return False
        return stored is ABSENT or isinstance(stored, property)

    def _by_position(self, owner: str, position: int, is_key: bool) -> str | None:
        if owner.endswith(HOOKS):
            return None if is_key else f"{owner}[{position}]"
        key = f"{owner}[..., {position}, 'key']"
        return key if is_key else self.item(owner, self.value(key))


def is_in_library(path: str) -> bool:
    """Whether a path starts from one of torch's or Python's modules."""
    found = _LIBRARY_ROOT.match(path)
    return found is not None and is_library(found[1])


def is_internal(path: str) -> bool:
    """Whether a path leads through what is private to torch, Python or aotc, which its version stands for."""
    found = _LIBRARY_ROOT.match(path)
    if found is None or not is_library(found[1]):
        return False
    names = [*found[1].split("."), found[2]]
    # Some of aotc's operators exist only in a process that traces.
    is_ours = names[0] == "aotc" or names == ["torch", "ops", "aotc"]
    # The minor version of Python is in a bundle's key.
    return is_ours or found[2] == "version_info" or any(name.startswith("_") for name in names)


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)


def _is_slice(source: Source) -> bool:
    return getattr(source, "index_is_slice", False)
