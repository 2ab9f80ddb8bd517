"""Refuses a call of a `functools.cache` whose cache matters.

Dynamo traces the function and ignores its cache. That is eager's result only if the function gives an equal
one each time, and nothing changes what it gave.
"""

from types import FunctionType
from typing import Any

import torch
from torch._dynamo.variables import UserDefinedObjectVariable
from torch._dynamo.variables.base import VariableTracker

from aotc.modules.values import is_users


class CachedCalls:
    """The cached functions that one trace called, with the fake tensors that they gave."""

    def __init__(self) -> None:
        self._refusals: list[str] = []
        self._given: list[tuple[str, torch.Tensor, int]] = []

    def note(self, function: FunctionType, nodes: list[torch.fx.Node], result: VariableTracker) -> None:
        """Notes a call, which added `nodes` to the graph."""
        name = function.__qualname__
        if any(map(_is_random, nodes)):
            self._refusals.append(f"it calls {name}, whose cache keeps random numbers")
        for part in _parts(result):
            if part.is_tensor():
                fake = part.as_proxy().node.meta["example_value"]
                self._given.append((name, fake, fake._version))
            elif isinstance(part, UserDefinedObjectVariable) or part.python_type() in (list, dict, set):
                self._refusals.append(f"it calls {name}, whose cache keeps an object that may change")

    def refusals(self) -> list[str]:
        """Why the trace, which has ended, is not what eager does."""
        written = [name for name, fake, version in self._given if fake._version != version]
        return self._refusals + [f"it writes to a tensor that the cache of {name} keeps" for name in written]


def cached_function(callee: VariableTracker) -> FunctionType | None:
    """The user's function that one of Dynamo's variables caches, or `None`."""
    wrapper = getattr(callee, "wrapper_obj", None)
    function = getattr(wrapper, "__wrapped__", None)
    return function if hasattr(wrapper, "cache_info") and is_users(function) else None


def _parts(result: VariableTracker) -> list[VariableTracker]:
    """A result, or the items of a tuple."""
    value: Any = result.realize()
    return (
        [part for item in value.items for part in _parts(item)] if value.python_type() is tuple else [value]
    )


def _is_random(node: Any) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
