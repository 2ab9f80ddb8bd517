"""Runs a module on its examples, to learn how each of its parts is called, and leaves it as it was."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from aotc.compat.private_torch import active_transform
from aotc.compiler.trace.calls import Example, make_example
from aotc.compiler.trace.errors import TraceError
from aotc.errors import BuildError
from aotc.frontend.module.snapshot import restoring
from aotc.modules.marks import COMPILABLE, STAND_INS, marked_functions
from aotc.modules.signature import Signature, forward_of

Invocation: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
# For each module or marked function: its calls, or why one cannot be written down.
Recording: TypeAlias = dict[Any, list[Example | TraceError]]


def record(root: Any, calls: Sequence[Invocation]) -> Recording:
    """The calls that each submodule and marked function gets."""
    recording: Recording = defaultdict(list)

    def note(target: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            _check_modes()
            recording[target].append(make_example(Signature.of(forward_of(target)), args, kwargs))
        except TraceError as error:
            recording[target].append(error)

    def noting(function: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            note(function, args, kwargs)
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(restoring(root, calls))
        for module in _modules(root)[1:]:
            stack.callback(module.register_forward_pre_hook(note, with_kwargs=True).remove)
        stack.callback(STAND_INS.reset, STAND_INS.set({f: noting(f) for f in marked_functions(COMPILABLE)}))
        for args, kwargs in calls:
            try:
                with torch.no_grad():
                    root(*args, **kwargs)
            except Exception as error:
                raise BuildError(
                    f"the model fails on its example inputs with {type(error).__name__}: {error}",
                    "check that model(*example_inputs) runs",
                ) from error
    return recording


def _check_modes() -> None:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise TraceError("it is called with autocast on")
    if transform := active_transform():
        raise TraceError(f"it is called under {transform}")
    if torch.is_grad_enabled():
        raise TraceError("it is called with gradients on")


def _modules(root: object) -> list[torch.nn.Module]:
    return list(root.modules()) if isinstance(root, torch.nn.Module) else []
