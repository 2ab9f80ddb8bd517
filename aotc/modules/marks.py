"""Marks that say which parts of a model to compile and which to leave in Python."""

import contextvars
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from aotc.errors import UsageError

T = TypeVar("T")
COMPILABLE, EAGER = "compilable", "eager"

_MARKS: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
# While an attached or recorded model runs: what serves each marked function in its place.
STAND_INS: contextvars.ContextVar[Mapping[Any, Callable[..., Any]] | None] = contextvars.ContextVar(
    "aotc_stand_ins", default=None
)


def compilable(target: T) -> T:
    """Marks a module class or a function: compile this, wherever it sits in the model."""
    _mark(target, COMPILABLE)
    return target if isinstance(target, type) else _redirectable(target)


def eager(target: T) -> T:
    """Marks a module class or a function: leave this to Python, and so whatever calls it too."""
    _mark(target, EAGER)
    return target


def register(cls: type) -> None:
    """As `compilable`, for a class that is not yours."""
    if not isinstance(cls, type):
        raise UsageError(f"register takes a module class, not {cls!r:.80}", "pass type(module)")
    _mark(cls, COMPILABLE)


def unregister(cls: type) -> None:
    """Takes the mark off a class."""
    if _MARKS.pop(cls, None) is None:
        raise UsageError(f"{getattr(cls, '__name__', cls)} is not registered", "call aotc.register first")


def class_mark(cls: type) -> str | None:
    """The mark of a class, or else of its nearest marked base."""
    return next((_MARKS[base] for base in cls.__mro__ if base in _MARKS), None)


def class_names(module: object) -> set[str]:
    """Each name by which a recipe can mark the class of `module`."""
    classes = type(module).__mro__
    return {name for cls in classes for name in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}")}


def marked_functions(mark: str) -> list[Any]:
    """The functions, as they were written, that have this mark."""
    return [
        target for target, given in list(_MARKS.items()) if given == mark and not isinstance(target, type)
    ]


def _mark(target: object, mark: str) -> None:
    if not inspect.isfunction(target) and not (isinstance(target, type) and hasattr(target, "named_modules")):
        raise UsageError(
            f"only a module class or a function can be marked {mark}, not {target!r:.80}",
            "put the mark on a subclass of torch.nn.Module, or on a def",
        )
    _MARKS[target] = mark


def _redirectable(function: Any) -> Any:
    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        # Dynamo cannot read a context variable, and a trace of a caller must see the function itself.
        if "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        stand_in = (STAND_INS.get() or {}).get(function) or vars(marked).get("forward")
        return (stand_in or function)(*args, **kwargs)

    return marked
