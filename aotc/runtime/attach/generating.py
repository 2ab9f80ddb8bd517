"""What is particular to the calls of a compiled part of a model that generates."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from aotc.compat.captured_outputs import captured_key, keys_being_captured
from aotc.modules.paths import HOOKS
from aotc.ops.library import MEMBER
from aotc.runtime.execute.contract import AssumptionMismatch


def member_ops(target: object) -> dict[str, Callable[..., object]]:
    """The operator that gives a callback one of the live layer's submodules or attributes."""
    return {MEMBER: lambda path: operator.attrgetter(path)(target) if path else target}


def captured_inside(target: Any, facts: Iterable[str]) -> frozenset[str]:
    """What transformers' hooks would collect inside `target`, if it was traced without them."""
    inner = list(target.modules())[1:] if any(fact.startswith("own_hooks(") for fact in facts) else []
    keys = (captured_key(hook) for module in inner for hook in vars(module)[HOOKS[0]].values())
    return frozenset(filter(None, keys))


def refuse_capture(inside: frozenset[str]) -> None:
    """Raises if this call is to collect any of these."""
    if asked := inside.intersection(keys_being_captured()):
        raise AssumptionMismatch(f"the call asks for {min(asked)}, which a compiled layer does not keep")


class OwnCall:
    """Stands in for the method by which `generate` hands a model with a static cache to `torch.compile`.

    That would compile at run time, without a word, the Python around the code that is attached.
    """

    NAME = "get_compiled_call"

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._model.__call__

    def __deepcopy__(self, memo: object) -> "OwnCall":
        """A copy of the model drops this entry."""
        return self

    @classmethod
    def install(cls, model: object) -> None:
        """Makes a model that has the method, and has not been given another, run its own call."""
        if hasattr(type(model), cls.NAME):
            vars(model).setdefault(cls.NAME, cls(model))

    @classmethod
    def remove(cls, model: object) -> None:
        """Undoes `install`."""
        if isinstance(vars(model).get(cls.NAME), cls):
            del vars(model)[cls.NAME]
