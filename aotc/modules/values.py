"""Describes a live value as JSON data, which is equal only for values that trace alike and holds no text."""

import enum
import functools
import hashlib
import math
import re
import sys
import types
from collections import deque
from typing import Any

import torch

from aotc.ir.text_digest import text_digest
from aotc.modules.watch import ABSENT, Watch, is_fixed, proxied
from aotc.ops.dispatch import dtype_name

CONTAINERS = (tuple, list, deque, dict, set, frozenset)
_SCALARS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, re.Pattern)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_MOST_ITEMS = 16


def is_library(module_name: str | None) -> bool:
    """Whether a Python module is torch's, Python's or aotc's, which their versions stand for."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "aotc") or package in sys.stdlib_module_names


def is_users(function: object) -> bool:
    """Whether this is a Python function from outside those libraries."""
    return isinstance(function, types.FunctionType) and not is_library(function.__globals__.get("__name__"))


def is_numpy(value: object) -> bool:
    """Whether this is an array or a scalar of NumPy's."""
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes")


def is_constant(value: object) -> bool:
    """Whether `describe_value` says all that there is to say of `value`, and not only its class."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    return isinstance(value, _SCALARS + _CODE) or is_numpy(value) or _prints_its_value(value)


def describe_value(value: Any, watch: Watch, outer: tuple[int, ...] = ()) -> Any:
    """`value` as data. Of a dict that is its keys, and of a tensor its dtype and shape.

    An object with attributes is described by its class, as each attribute that was read has its own fact.
    """
    if value is ABSENT:
        return "not set"
    if isinstance(value, torch.Tensor):
        watch.tensors[id(value)] = value
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    if isinstance(value, types.MappingProxyType):
        return describe_value(proxied(value), watch, outer)
    if isinstance(value, CONTAINERS):
        return "itself" if id(value) in outer else _container(value, watch, (*outer, id(value)))
    if isinstance(value, _CODE):
        return _code(value, watch)
    if is_numpy(value):
        return f"numpy {value.dtype}{list(value.shape)} {_digest(value.tobytes())}"
    if isinstance(value, _SCALARS):
        return _scalar(value, watch, outer)
    name = describe_class(watch.class_of(value))
    if not _prints_its_value(value):
        return f"a {name}"
    return repr(value) if type(value).__module__ == "torch" else f"{name} {_text(repr(value), watch)}"


def describe_class(cls: type) -> str:
    """A class's name and its bases'. Its module is left out, since a file may be imported under any name."""
    if is_library(cls.__module__):
        return cls.__qualname__
    return f"{cls.__qualname__}({', '.join(map(describe_class, cls.__bases__))})"


def key_digest(key: object, watch: Watch) -> str:
    """What a path holds in the place of a dict's key."""
    described = describe_value(key, watch)
    return described if type(key) is str else text_digest(repr(described))


def tensor_digest(tensor: torch.Tensor) -> str:
    """A short hash of a tensor's values."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    data = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data.data).hexdigest()[:16]


@functools.lru_cache(maxsize=1 << 12)
def code_digest(code: types.CodeType) -> str:
    """A hash of a function's instructions, whichever file and line it is at."""

    def plain(constant: object) -> str:
        if isinstance(constant, types.CodeType):
            return code_digest(constant)
        return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

    parts = (code.co_code, code.co_names, code.co_varnames, [plain(c) for c in code.co_consts])
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _scalar(value: object, watch: Watch, outer: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return {f"{type(value).__qualname__}.{value._name_}": describe_value(value._value_, watch, outer)}
    if isinstance(value, re.Pattern):
        return f"pattern {describe_value(value.pattern, watch)} with flags {value.flags}"
    plain: Any = value
    if isinstance(value, str):
        plain = _text(str.__str__(value), watch)
    elif isinstance(value, bytes):
        plain = f"bytes of {_text(value.decode(errors='surrogateescape'), watch)}"
    elif isinstance(value, complex):
        plain = complex.__repr__(value)
    elif isinstance(value, float):
        plain = float.__float__(value) if math.isfinite(value) else float.__repr__(value)
    elif isinstance(value, int) and not isinstance(value, bool):
        plain = int.__int__(value)
    return plain if is_fixed(type(value)) else {describe_class(type(value)): plain}


def _container(container: Any, watch: Watch, outer: tuple[int, ...]) -> Any:
    if not isinstance(container, tuple | frozenset):
        watch.container(container)
    # The entries that an attached module has in its `__dict__` are none of its own.
    kept = [k for k, v in container.items() if not _is_added(v)] if type(container) is dict else container
    items: Any = [describe_value(item, watch, outer) for item in kept]
    if isinstance(container, set | frozenset):
        items.sort(key=repr)
    if len(items) > _MOST_ITEMS:
        items = f"{len(items)} items with digest {_digest(repr(items).encode())}"
    return items if type(container) in (list, dict) else {describe_class(watch.class_of(container)): items}


def _is_added(entry: object) -> bool:
    is_ours = str(type(entry).__module__).startswith("aotc.runtime.")
    return is_ours and getattr(entry, "displaced", ABSENT) is ABSENT


def _code(value: Any, watch: Watch) -> str:
    if isinstance(value, type):
        return f"class {describe_class(value)}"
    if isinstance(value, types.ModuleType):
        return f"module {value.__name__}" if is_library(value.__name__) else "a Python module"
    if isinstance(value, types.MethodType):
        return str(describe_value(value.__func__, watch))
    if not is_users(value):
        return ".".join(filter(None, (value.__module__, value.__qualname__)))
    code = watch.attribute(value, "__code__")
    frame = (code.co_exceptiontable, code.co_freevars, code.co_argcount, code.co_kwonlyargcount)
    return f"{value.__qualname__} with code {_digest(repr((code_digest(code), frame)).encode())}"


def _prints_its_value(value: object) -> bool:
    """Whether this is a library's value, such as a dtype, a range, an operator, a date or a path."""
    cls = type(value)
    if isinstance(value, (torch.nn.Module, torch.Tensor, types.MappingProxyType, *CONTAINERS)):
        return False
    if not is_library(cls.__module__) and cls.__module__.partition(".")[0] != "numpy":
        return False
    is_mutable = cls.__hash__ is None and hasattr(value, "__dict__")
    return not is_mutable and " at 0x" not in repr(value)


def _text(text: str, watch: Watch) -> str:
    digest = text_digest(text)
    watch.strings[digest] = text
    return digest


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
