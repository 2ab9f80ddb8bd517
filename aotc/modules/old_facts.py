"""Reads the facts in the bundles of aotc 0.2, which hold strings in the clear and some tensors as constants.

self.mlp.scale                    a value
type(self.act)                    only the type of a value, or that there is none
content(self.tables[0])           the bytes of a tensor that the bundle holds
"""

import ast
import enum
import hashlib
import math
import types
from collections import deque
from typing import Any

import torch

from aotc.modules.paths import follow_node
from aotc.modules.values import code_digest, describe_value, is_users, tensor_digest
from aotc.modules.watch import ABSENT, Watch


def read_old_fact(node: Any, root: Any, watch: Watch) -> Any:
    """What a parsed fact is for the module or function `root`, in the words of those bundles."""
    form = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    value = follow_node(node.args[0] if form in ("type", "content") else node, root, watch, runs_code=True)
    if value is ABSENT:
        return "not set"
    if form == "type":
        return watch.class_of(value).__qualname__
    if form == "content" and isinstance(value, torch.Tensor):
        watch.attribute(value, "_version" if not value.is_inference() else "dtype")
        return f"{_describe(value, watch)} with content {tensor_digest(value)}"
    return _describe(value, watch)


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
        return describe_value(value, watch)
    if isinstance(value, tuple | list | deque | dict | set | frozenset):
        if not isinstance(value, tuple | frozenset):
            watch.container(value)
        items = [_describe(item, watch) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, types.MethodType):
        return _describe(value.__func__, watch)
    if is_users(value):
        return f"{value.__qualname__} with code {code_digest(watch.attribute(value, '__code__'))}"
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return f"{value.dtype}{list(value.shape)} with content {_describe(value.tobytes(), watch)}"
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__qualname__
