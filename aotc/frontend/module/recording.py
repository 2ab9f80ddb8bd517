"""Runs a model's outermost calls, to learn how each of its parts is called, and leaves it as it was."""

import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from aotc.compat.private_torch import active_transform
from aotc.compiler.trace.calls import Example, make_example
from aotc.compiler.trace.errors import TraceError
from aotc.errors import BuildError
from aotc.frontend.module.snapshot import restoring
from aotc.frontend.module.work import CountingWork
from aotc.modules.calls import Call
from aotc.modules.holders import places_in
from aotc.modules.marks import COMPILABLE, STAND_INS, marked_functions
from aotc.modules.signature import Signature, forward_of
from aotc.modules.subject import Subject

# The modules and marked functions that are running, the outermost first.
Stack: TypeAlias = tuple[Any, ...]


class UnrepeatableCall(BuildError):
    """A recorded call that fails when it is made again."""


@dataclass(frozen=True)
class Seen:
    """A call that a part got during the `outermost` call, or why it cannot be written down."""

    example: Example | TraceError
    callers: Stack
    outermost: Call


@dataclass
class Recording:
    """The calls that each module and marked function got, and the work that was done under each stack."""

    calls: dict[Any, list[Seen]] = field(default_factory=lambda: defaultdict(list))
    work: Counter[Stack] = field(default_factory=Counter)

    def uncompiled(self, target: object, compiled: Collection[Any]) -> list[Seen]:
        """The calls that `target` still gets from Python, once these parts are compiled."""
        return [seen for seen in self.calls.get(target, ()) if not any(c in compiled for c in seen.callers)]


def record(subject: Subject) -> Recording:
    """Runs each of the subject's calls."""
    run = _Run()
    with contextlib.ExitStack() as stack:
        arguments = [(call.args, call.kwargs) for call in subject.calls]
        if any(call.is_shared for call in subject.calls):
            # Only this thread's writes to a parameter are undone.
            weights = [w for target in subject.called for w in getattr(target, "parameters", list)()]
            stack.enter_context(restoring(weights, arguments, generators=False))
        else:
            stack.enter_context(restoring(subject.called, arguments))
        functions = {function: run.noting(function) for function in marked_functions(COMPILABLE)}
        stack.callback(STAND_INS.reset, STAND_INS.set(functions))
        for call in subject.calls:
            run.outermost, target = call, subject.target(call)
            # A recorded call has been through the module's hooks already.
            entry = functions.get(target) or (_forward if subject.recorded else _called)(target)
            try:
                call.rewind()
                with run.tapping(subject.root), _modes(call), CountingWork(run.note_work):
                    entry(*call.args, **call.kwargs)
            except Exception as error:
                raise _failure(subject, call, error) from error
    return run.recording


def example_of(target: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example | TraceError:
    """A call that is made in this thread's present modes, as it is traced, or why it cannot be."""
    try:
        _check_modes()
        return make_example(Signature.of(forward_of(target)), args, kwargs)
    except TraceError as error:
        return error.with_traceback(None)


def _forward(module: torch.nn.Module) -> Callable[..., Any]:
    return lambda *args, **kwargs: module.forward(*args, **kwargs)


def _called(module: torch.nn.Module) -> Callable[..., Any]:
    return module


def _modes(call: Call) -> contextlib.AbstractContextManager[None]:
    return replace(call.modes, grad=call.differentiated, inference=False).set()


def _failure(subject: Subject, call: Call, error: Exception) -> BuildError:
    cause = f"{type(error).__name__}: {error}"
    if not subject.recorded:
        return BuildError(
            f"the model fails on its example inputs with {cause}", "check that model(*example_inputs) runs"
        )
    return UnrepeatableCall(
        f"a recorded call of {call.place or subject.name} fails when it is made again, with {cause}",
        "keep what its forward needs, such as an open file, until the end of the block",
    )


class _Run(threading.local):
    """Notes the calls of one build. Each thread has its own stack, and shares the rest."""

    __slots__ = ("outermost", "recording")
    outermost: Call
    stack: Stack = ()

    def __init__(self) -> None:
        self.recording: Recording = getattr(self, "recording", None) or Recording()

    def noting(self, target: Any) -> Callable[..., Any]:
        forward = forward_of(target)

        @functools.wraps(forward, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            callers = self.stack
            self.stack = ()
            seen = Seen(example_of(target, args, kwargs), callers, self.outermost)
            self.recording.calls[target].append(seen)
            self.stack = (*callers, target)
            try:
                return forward(*args, **kwargs)
            finally:
                self.stack = callers

        return call

    def note_work(self, work: int) -> None:
        if self.stack:
            self.recording.work[self.stack] += work * self.outermost.count

    @contextlib.contextmanager
    def tapping(self, root: object) -> Iterator[None]:
        """Takes the place of each forward, since a hook does not see a direct call of it."""
        with contextlib.ExitStack() as stack:
            for module in places_in(root).values() if isinstance(root, torch.nn.Module) else ():
                table = vars(module)
                if "forward" in table:
                    stack.callback(table.update, forward=table["forward"])
                else:
                    stack.callback(table.pop, "forward", None)
                table["forward"] = self.noting(module)
            yield


def _check_modes() -> None:
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise TraceError("it is called with autocast on")
    if transform := active_transform():
        raise TraceError(f"it is called under {transform}")
    if torch.is_grad_enabled():
        raise TraceError("it is called with gradients on")
