"""Names a call's arguments, so that calls which mean the same look the same."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aotc.modules.containers import describe, literal


class Signature:
    """The parameters of a function: the names of those given by position, and the constant defaults."""

    def __init__(self, positional: Sequence[str], defaults: Mapping[str, Any]) -> None:
        self.positional, self.defaults = tuple(positional), dict(defaults)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        """The signature of a function or a bound method."""
        parameters, defaults = inspect.signature(function).parameters.values(), {}
        for parameter in parameters:
            with contextlib.suppress(TypeError):
                describe(parameter.default, lambda value, _: literal(value))
                defaults[parameter.name] = parameter.default
        return cls([p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD], defaults)

    def names(self, count: int) -> Sequence[str]:
        """What the first `count` positional arguments are called."""
        extra = count - len(self.positional)
        return (
            self.positional[:count]
            if extra <= 0
            else (*self.positional, *map("args[{}]".format, range(extra)))
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument of a call by name, with the defaults filled in."""
        given = dict(zip(self.names(len(args)), args, strict=True), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise TypeError(
                f"got multiple values for argument {min(kwargs.keys() & self.names(len(args)))!r}"
            )
        return self.defaults | given


def forward_of(target: Any) -> Callable[..., Any]:
    """A module's forward, or a function itself."""
    return target if inspect.isfunction(target) else target.forward
