"""Stands in for the forward of one live module, or for a marked function, and steps aside again."""

import contextlib
import contextvars
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from aotc.modules.holders import places_in, root_of
from aotc.modules.marks import STAND_INS
from aotc.modules.signature import forward_of
from aotc.modules.watch import ABSENT
from aotc.runtime.attach.copies import METHODS, forget_copies, keep_copies_plain
from aotc.runtime.attach.generating import OwnCall
from aotc.runtime.attach.layouts import OwnLayouts

# What a stand-in may put in a module's `__dict__`.
ENTRIES = frozenset({"forward", "state_dict", OwnCall.NAME, *METHODS})
# Whether this thread is recording, building or looking something up, which nothing may then start again.
STEPPED_ASIDE = contextvars.ContextVar("aotc_stepped_aside", default=False)
# By their owners. One that has been wrapped since is no longer in its owner's `__dict__`.
_INSTALLED = weakref.WeakKeyDictionary[Any, "weakref.WeakSet[StandIn]"]()


class StandIn:
    """Gets the calls of `target`, from the `__dict__` of `owner`. They differ only for a marked function."""

    def __init__(self, owner: Any, target: Any) -> None:
        self.owner, self.target = owner, target
        self.displaced = vars(target).get("forward", ABSENT)
        self.layouts = OwnLayouts(target)
        # transformers reads the signature of a model's forward.
        self.__wrapped__ = forward_of(target)
        # torch.export reads this before it makes the call that is refused with the reason.
        self.__code__ = getattr(self.__wrapped__, "__code__", None)

    def install(self) -> None:
        """Makes calls come here."""
        vars(self.owner)["forward"] = self
        _INSTALLED.setdefault(self.owner, weakref.WeakSet()).add(self)
        if isinstance(self.owner, torch.nn.Module):
            keep_copies_plain(self.owner, self, self.displaced)
            OwnCall.install(self.owner)

    def remove(self) -> None:
        """Gives the owner the forward that it had."""
        _INSTALLED.get(self.owner, weakref.WeakSet()).discard(self)
        forget_copies(self.owner, self)
        OwnCall.remove(self.owner)
        self.layouts.restore()
        if vars(self.owner).get("forward") is self:
            del vars(self.owner)["forward"]
            if self.displaced is not ABSENT:
                vars(self.owner)["forward"] = self.displaced

    def eager(self) -> Callable[..., Any]:
        """What would have been called, with the weights laid out as it would have found them."""
        self.layouts.settle()
        if self.displaced is ABSENT and isinstance(self.target, torch.nn.Module):
            return types.MethodType(type(self.target).forward, self.target)
        return self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        """What a copy gets where the user's own wrapper holds this forward."""
        if self.displaced is ABSENT:
            return functools.partial, (type(self.target).forward, self.target)
        return functools.partial, (self.displaced,)


class _Relay(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return ((STAND_INS.get() or {}).get(self.target) or self.eager())(*args, **kwargs)


def relay(modules: Iterable[torch.nn.Module]) -> None:
    """Hands the calls of each to the compiled function that is running, unless it has its own stand-in."""
    for module in modules:
        if not isinstance(vars(module).get("forward"), StandIn):
            _Relay(module, module).install()


def stand_ins(model: object) -> list[StandIn]:
    """What stands in for `model`, or for any module that it holds."""
    forwards = [vars(owner).get("forward") for owner in _owners(model)]
    return [forward for forward in forwards if isinstance(forward, StandIn)]


def installed(model: object) -> list[StandIn]:
    """The same, with those that something else has been put around."""
    return [each for owner in _owners(model) for each in list(_INSTALLED.get(owner, ()))]


def _owners(model: object) -> Iterable[Any]:
    return [model] if isinstance(model, types.FunctionType) else places_in(root_of(model)).values()


@contextlib.contextmanager
def detached(model: object) -> Iterator[None]:
    """Takes out whatever stands in for `model` or its modules, for a while."""
    found, token = stand_ins(model), STEPPED_ASIDE.set(True)
    for each in found:
        each.remove()
    try:
        yield
    finally:
        STEPPED_ASIDE.reset(token)
        for each in found:
            each.install()


@contextlib.contextmanager
def keeping_stand_ins(model: object) -> Iterator[None]:
    """On leaving, what stands in for each module is as it was, whatever has been written to the module."""
    tables = [vars(module) for module in places_in(root_of(model)).values()]
    kept = [{name: table[name] for name in ENTRIES if name in table} for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, kept, strict=True):
            for name in ENTRIES - entries.keys():
                table.pop(name, None)
            table.update(entries)
