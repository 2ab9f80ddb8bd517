"""Describes a live value loosely: by what it holds or is called, whatever its class."""

import enum
import hashlib
import math
import types
from typing import Any

import torch

from aotc.modules.values import CONTAINERS, code_digest, describe_value, is_numpy, is_users, tensor_digest
from aotc.modules.watch import ABSENT, Watch


def outline(value: Any, watch: Watch) -> object:
    """`value` as JSON data. A number or a string is itself, a container its items, and an object its name."""
    if value is ABSENT or isinstance(value, torch.Tensor):
        return describe_value(value, watch)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()[:16]
    if isinstance(value, enum.Enum | torch.dtype | torch.device | complex | slice | range):
        return str(value)
    if is_numpy(value):
        if value.shape == ():
            return outline(value.item(), watch)
        return f"{value.dtype}{list(value.shape)} with content {outline(value.tobytes(), watch)}"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, CONTAINERS):
        if not isinstance(value, tuple | frozenset):
            watch.container(value)
        items = [outline(item, watch) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, types.MethodType):
        return outline(value.__func__, watch)
    if is_users(value):
        return f"{value.__qualname__} with code {code_digest(watch.attribute(value, '__code__'))}"
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__qualname__


def content(value: object, watch: Watch) -> object:
    """The outline of `value`, and for a tensor a digest of its elements too."""
    if not isinstance(value, torch.Tensor):
        return outline(value, watch)
    # Each write to a tensor changes its version, which an inference tensor lacks.
    watch.attribute(value, "dtype" if value.is_inference() else "_version")
    return f"{outline(value, watch)} with content {tensor_digest(value)}"


def class_alone(value: object, watch: Watch) -> object:
    """The outline of the class of `value`. An enum's member is itself, because its class hides which it is.

    So a bundle that recorded only the enum, and may hold the branch of another member, serves none of them.
    """
    if value is ABSENT or isinstance(value, enum.Enum):
        return outline(value, watch)
    return outline(watch.class_of(value), watch)
