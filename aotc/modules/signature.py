"""Names a call's arguments, so that calls which mean the same look the same."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from aotc.modules.containers import describe, literal


class Signature:
    """The parameters of a function: the names of those given by position, and the constant defaults.

    A plan cannot describe the `others` among its defaults. To pass one is to leave that argument out.
    """

    def __init__(
        self, positional: Sequence[str], defaults: Mapping[str, Any], others: Mapping[str, Any] | None = None
    ) -> None:
        self.positional, self.defaults, self._others = tuple(positional), dict(defaults), dict(others or {})

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        """The signature of a function or a bound method."""
        parameters, defaults = inspect.signature(function).parameters.values(), {}
        for parameter in parameters:
            with contextlib.suppress(TypeError):
                describe(parameter.default, lambda value, _: literal(value))
                defaults[parameter.name] = parameter.default
        others = {
            p.name: p.default for p in parameters if p.default is not p.empty and p.name not in defaults
        }
        return cls([p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD], defaults, others)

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
        if not kwargs and not self._others and len(args) <= len(self.positional):
            bound = self.defaults.copy()
            for place, value in enumerate(args):
                bound[self.positional[place]] = value
            return bound
        given = dict(zip(self.names(len(args)), args, strict=True), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise TypeError(
                f"got multiple values for argument {min(kwargs.keys() & self.names(len(args)))!r}"
            )
        for name, default in self._others.items():
            if name in given and given[name] is default:
                del given[name]
        return self.defaults | given


def forward_of(target: Any) -> Callable[..., Any]:
    """A module's forward, or a function itself."""
    return target if inspect.isfunction(target) else target.forward
