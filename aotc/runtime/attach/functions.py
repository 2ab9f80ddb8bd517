"""Stands in for a function that was given to `compile`, and sends each call to a module that serves it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from aotc.runtime.attach.function_module import (
    FunctionModule,
    Given,
    function_module,
    signature_of,
    variables_of,
)
from aotc.runtime.attach.stand_in import STEPPED_ASIDE, StandIn
from aotc.runtime.locks import new_lock
from aotc.runtime.stats import Stats

# Attaches a module that has not been seen before, with these counters.
Start: TypeAlias = Callable[[torch.nn.Module, Stats], object]
_MOST_KEPT = 64
_TABLE = "_aotc_functions"


def compiled_function(function: Callable[..., Any], start: Start) -> Callable[..., Any]:
    """A plain function, so that it binds as a method does, and a trace of its caller can pass through it."""

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or STEPPED_ASIDE.get():
            return function(*args, **kwargs)
        return vars(compiled).get("forward", function)(*args, **kwargs)

    dispatcher = Dispatcher(compiled, function, start)
    vars(compiled).update(forward=dispatcher, stats=dispatcher.stats)
    return compiled


def release(function: object) -> None:
    """Makes a compiled function run its Python from now on."""
    attributes = getattr(getattr(function, "__func__", function), "__dict__", {})
    if isinstance(attributes.get("forward"), Dispatcher):
        del attributes["forward"]


class _Table:
    """Modules that serve functions. The first object that is passed keeps them, so they go when it does."""

    def __init__(self) -> None:
        self.entries: dict[tuple[object, ...], tuple[list[int], FunctionModule]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of that object starts with none."""
        return tuple, ()


class Dispatcher:
    """Has a module for each set of objects that the function is passed."""

    def __init__(self, compiled: object, function: Callable[..., Any], start: Start) -> None:
        self.stats = Stats()
        self._compiled, self._function, self._start = compiled, function, start
        self._variables, self._table, self._lock = variables_of(function), _Table(), new_lock()
        self._is_method = next(iter(signature_of(function).parameters), "") in ("self", "cls")
        self._started = weakref.WeakValueDictionary[int, torch.nn.Module]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if args and self._is_forward_of(args[0]):
            return self._forward(*args, **kwargs)
        passed: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        given = {
            place: value
            for place, value in passed
            if isinstance(value, torch.nn.Module) or (place == 0 and self._is_method and not _is_data(value))
        }
        if given:
            args = tuple(None if place in given else value for place, value in enumerate(args))
            kwargs = {name: None if name in given else value for name, value in kwargs.items()}
        return self._module(given).forward(*args, **kwargs)

    def _is_forward_of(self, module: object) -> bool:
        if not isinstance(module, torch.nn.Module) or type(module).forward is not self._compiled:
            return False
        return "forward" not in vars(module) or isinstance(vars(module)["forward"], StandIn)

    def _forward(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A module's own forward is served as the module, from the bundle that `record` also makes."""
        if "forward" in vars(module) or id(module) in self._started:
            return self._function(module, *args, **kwargs)
        self._started[id(module)] = module
        self._start(module, Stats())
        return module.forward(*args, **kwargs)

    def _module(self, given: Given) -> FunctionModule:
        key = (self, *given, *map(id, given.values()))
        named = [id(value) for value in self._variables().values() if isinstance(value, torch.nn.Module)]
        with self._lock:
            entries = self._table_of(next(iter(given.values()), None)).entries
            if key not in entries or entries[key][0] != named:
                module = function_module(self._function, given)
                self._start(module, self.stats)
                entries[key] = named, module
                if len(entries) > _MOST_KEPT:
                    del entries[next(iter(entries))]
            return entries[key][1]

    def _table_of(self, keeper: object) -> _Table:
        attributes = getattr(keeper, "__dict__", None)
        if not isinstance(attributes, dict):
            return self._table
        if not isinstance(attributes.get(_TABLE), _Table):
            attributes[_TABLE] = _Table()
        return attributes[_TABLE]


def _is_data(value: object) -> bool:
    """Whether a method's `self` is a tensor or a named tuple, which a call takes as it takes any argument."""
    return isinstance(value, torch.Tensor | tuple)
