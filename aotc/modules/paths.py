"""Follows a path from a live module to one of the values that it reads.

A path is written as Python, and is parsed and followed, not evaluated:

    self.mlp.scale
    self.forward.__globals__['EPSILON']
    module('os').environ._data[b'GAIN']
    self.config.size[...]                   what a property or `__getattr__` gives, by running it
    self.parent()                           what a weak reference refers to
    self.gains[..., 'text 2c26b46b68ffc68f']  the value under the key with this digest
    self.gains[..., 0]                      a dict's first value
    self.gains[..., 0, 'key']               its first key
"""

import ast
import enum
import functools
import importlib
import re
import threading
import types
import weakref
from collections import deque
from itertools import islice
from typing import Any

import torch

from aotc.modules.values import key_digest
from aotc.modules.watch import ABSENT, Watch, is_fixed, proxied

# Hooks are taken by position, since their keys count every hook that the process has ever registered.
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MEMBERS = ("_modules", "_parameters", "_buffers")
_C_GETTERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_READ_ONLY = ("__globals__", "__closure__", "__func__", "__self__")
_VARIABLE = re.compile(
    r"(?P<function>.*)\."
    r"(__globals__\['(?P<global>\w+)'\]|__closure__\[(?P<cell>\d+)\]\.cell_contents)(?P<rest>.*)"
)


def follow(path: str, root: object, watch: Watch | None = None) -> Any:
    """The object at a path, or `ABSENT`."""
    return follow_node(parse(path), root, watch or Watch())


def member(root: object, name: str, watch: Watch) -> Any:
    """The submodule or tensor with a dotted name such as `layers.0.weight`, or `ABSENT`."""
    for part in filter(None, name.split(".")):
        root = ABSENT if root is ABSENT else attribute(root, part, watch, runs_code=True)
    return root


def from_variable(path: str, root: object) -> tuple[str, str | None]:
    """A path from its last variable, as the code spells it, and the function that closes over that."""
    found = _VARIABLE.fullmatch(path)
    if found is None:
        return path, None
    if found["global"]:
        return found["global"] + found["rest"], None
    names = getattr(follow(f"{found['function']}.__code__", root), "co_freevars", ())
    cell = int(found["cell"])
    return (names[cell] if cell < len(names) else "a variable") + found["rest"], found["function"]


@functools.lru_cache(maxsize=1 << 14)
def parse(text: str) -> Any:
    """The syntax tree of a path or a fact."""
    return ast.parse(text, mode="eval").body


def is_path(node: ast.expr) -> bool:
    """Whether a syntax tree is that of a path. Raises if a key in it is no hashable literal."""
    match node:
        case ast.Name() | ast.Call(func=ast.Name(id="module"), args=[ast.Constant(value=str())]):
            return True
        case ast.Attribute(value=owner) | ast.Call(func=owner, args=[]):
            return is_path(owner)
        case ast.Subscript(value=owner, slice=key):
            hash(ast.literal_eval(key))
            return is_path(owner)
    return False


def follow_node(node: Any, root: Any, watch: Watch, runs_code: bool = False) -> Any:
    """The object at a parsed path, or `ABSENT`."""
    if isinstance(node, ast.Name):
        return root
    if isinstance(node, ast.Call) and node.args:
        try:
            return importlib.import_module(ast.literal_eval(node.args[0]))
        except ImportError:
            return ABSENT
    if _is_computed(node):
        owner = follow_node(node.value.value, root, watch)
        return owner if owner is ABSENT else watch.attribute(owner, node.value.attr)
    owner = follow_node(node.func if isinstance(node, ast.Call) else node.value, root, watch, runs_code)
    if owner is ABSENT:
        return ABSENT
    if isinstance(node, ast.Call):
        return owner() if isinstance(owner, weakref.ref) else ABSENT
    if isinstance(node, ast.Attribute):
        return attribute(owner, node.attr, watch, runs_code)
    return _item(owner, ast.literal_eval(node.slice), watch)


def attribute(owner: object, name: str, watch: Watch, runs_code: bool = False) -> Any:
    """`owner.name` as it is stored, or `ABSENT`.

    A method is its function. Unless `runs_code`, a property is itself and `__getattr__` is not asked: a trace
    goes into both, and what they read has facts of its own.
    """
    key = (id(owner), name, runs_code)
    if key not in watch.followed:
        watch.followed[key] = (owner, _attribute(owner, name, watch, runs_code))
    return watch.followed[key][1]


def _attribute(owner: object, name: str, watch: Watch, runs_code: bool) -> Any:
    if name == "__class__":
        return watch.class_of(owner)
    if isinstance(owner, type):
        return _class_attribute(owner, name, watch, runs_code)
    if isinstance(owner, types.FunctionType | types.MethodType) and name in _READ_ONLY:
        return getattr(owner, name, ABSENT)
    if isinstance(owner, threading.local | types.MethodType):
        return watch.attribute(owner, name)
    if name == "__dict__":
        return _namespace(owner, watch)
    inherited = watch.inherited(watch.class_of(owner), name)
    if not hasattr(type(inherited), "__set__"):
        stored = stored_attribute(owner, name, watch)
        if stored is not ABSENT:
            return stored
    if isinstance(inherited, types.FunctionType):
        return inherited
    if runs_code or isinstance(owner, types.ModuleType | enum.Enum) or _is_c_getter(inherited):
        return watch.attribute(owner, name)
    return inherited.__func__ if isinstance(inherited, staticmethod | classmethod) else inherited


def stored_attribute(owner: object, name: str, watch: Watch) -> Any:
    """What `owner` itself holds under `name`, and not its class, or `ABSENT`."""
    namespace = _namespace(owner, watch)
    if namespace is ABSENT:
        return ABSENT
    value = _entry(namespace, name, watch)
    if name.endswith(HOOKS) and isinstance(value, dict):
        watch.container(value)
        return tuple(value.values())
    if value is not ABSENT or not isinstance(owner, torch.nn.Module):
        return value
    if watch.inherited(type(owner), name) is not ABSENT:
        return ABSENT
    tables = [watch.entry(namespace, table) for table in MEMBERS]
    for table in [table for table in tables if name in table] or tables:
        value = watch.entry(table, name) if isinstance(table, dict) else getattr(owner, name, ABSENT)
    return value


def _is_computed(node: object) -> bool:
    return (
        isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and node.slice.value is ...
    )


def _namespace(owner: object, watch: Watch) -> Any:
    if isinstance(owner, torch.nn.Module | types.ModuleType):
        return vars(owner)
    return ABSENT if watch.inherited(type(owner), "__dict__") is ABSENT else watch.namespace(owner)


def _is_c_getter(inherited: object) -> bool:
    if isinstance(inherited, property):
        return not isinstance(inherited.fget, types.FunctionType)
    return isinstance(inherited, _C_GETTERS) or type(inherited).__name__ == "_tuplegetter"


def _class_attribute(cls: type, name: str, watch: Watch, runs_code: bool) -> Any:
    if name == "__dict__":
        return vars(cls) if is_fixed(cls) else proxied(vars(cls))
    if isinstance(watch.inherited(type(cls), name), _C_GETTERS):
        return getattr(cls, name, ABSENT) if is_fixed(cls) else watch.attribute(cls, name)
    found = watch.inherited(cls, name)
    is_plain = isinstance(found, types.FunctionType | property) or not hasattr(type(found), "__get__")
    if isinstance(found, staticmethod | classmethod) and not runs_code:
        return found.__func__
    return found if is_plain and found is not ABSENT else watch.attribute(cls, name)


def _item(owner: Any, key: Any, watch: Watch) -> Any:
    owner = proxied(owner) if isinstance(owner, types.MappingProxyType) else owner
    if isinstance(owner, dict):
        if not isinstance(key, tuple) or key[:1] != (...,):
            return _entry(owner, key, watch)
        found = _key(owner, key[1], watch)
        return found if key[2:] else _entry(owner, found, watch)
    if isinstance(owner, list | deque):
        watch.container(owner)
    base = next((cls for cls in (tuple, list) if isinstance(owner, cls)), type(owner))
    try:
        return base.__getitem__(owner, key)  # type: ignore[attr-defined]
    except (AttributeError, LookupError, TypeError):
        return ABSENT


def _key(table: dict[Any, Any], which: int | str, watch: Watch) -> Any:
    """The key at a position or with a digest."""
    watch.container(table)
    if isinstance(which, int):
        return next(islice(dict.keys(table), which, None), ABSENT)
    if id(table) not in watch.keys_by_digest:
        watch.keys_by_digest[id(table)] = {key_digest(key, watch): key for key in dict.keys(table)}
    return watch.keys_by_digest[id(table)].get(which, ABSENT)


def _entry(table: dict[Any, Any], key: object, watch: Watch) -> Any:
    # An attached module's forward is aotc's, and stands for whatever was there before.
    value = watch.entry(table, key)
    return getattr(value, "displaced", value) if key == "forward" else value
