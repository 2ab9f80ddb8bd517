"""Serves the calls of one attached forward from its programs, and counts or refuses those that miss."""

import contextvars
import copy
import inspect
import itertools
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from aotc.errors import CacheMiss, Error, InputMismatch
from aotc.modules.containers import map_tensors
from aotc.modules.marks import STAND_INS
from aotc.modules.signature import Signature
from aotc.modules.subject import kind_of
from aotc.runtime.attach.live import LiveProgram
from aotc.runtime.attach.stand_in import StandIn, relay
from aotc.runtime.execute.contract import AssumptionMismatch, GapMismatch, SizeMismatch
from aotc.runtime.execute.inference import (
    refuse_autocast,
    refuse_backward,
    refuse_gradient,
    refuse_transforms,
)

if TYPE_CHECKING:
    from aotc.runtime.attach.attachment import Attachment


@dataclass(frozen=True)
class Miss:
    """A call that no compiled code served, and why."""

    forward: "Forward"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: Error


@dataclass
class _Visit:
    """An outermost call that runs in Python. It is `counted` while a part of it that fell back is running.

    If it `trains`, none of its parts may run compiled.
    """

    attachment: "Attachment"
    counted: bool = False
    trains: bool = False
    wanted: Any = None


_VISIT: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar("aotc_visit", default=None)


class Forward(StandIn):
    """Runs the first of its `programs` that serves a call.

    If none does, and the build did not leave it `in_python`, that is a fallback. One with no programs is a
    bypass: compiled code never calls the modules inside it, so these cost a compiled call nothing.
    """

    def __init__(self, attachment: "Attachment", root: Any, target: Any, place: str) -> None:
        super().__init__(attachment.model if target is root else target, target)
        self.attachment, self.stats, self.is_root = attachment, attachment.stats, target is root
        self.place, self.name = place, place or kind_of(root)
        self._signature: Signature | None = None
        self.is_released = False
        self.take([], in_python=False)

    def release(self) -> None:
        """Steps aside for good. Inside a wrapper it cannot be taken out, and so hands each call on."""
        self.remove()
        self.is_released = True
        self.take([], in_python=False)

    def take(self, programs: list[LiveProgram], in_python: bool) -> None:
        """Runs these programs from now on."""
        if programs and self._signature is None:
            self._signature = Signature.of(self.__wrapped__)
        self.programs, self._in_python = programs, in_python
        # The call that led to a build ran in Python, and the next ones will not.
        self.layouts.is_settled = False

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if self.is_released:
            return self.eager()(*args, **kwargs)
        if (
            (newcomers := self.attachment.newcomers)
            and time.monotonic() >= newcomers.due
            and not _VISIT.get()
        ):
            self.attachment.notice_newcomers()
        refusals: list[tuple[LiveProgram, Error]] = []
        for program in self.programs:
            try:
                result = self._run(program, args, kwargs)
            except (CacheMiss, InputMismatch) as error:
                refusals.append((program, error))
                continue
            if refusals:
                self.programs = [program, *[each for each in self.programs if each is not program]]
            return result
        return self._run_python(args, kwargs, refusals)

    def _run(self, program: LiveProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._signature is not None
        arguments = self._signature.bind(args, kwargs)
        refuse_autocast(program.device)
        refuse_transforms()
        executor = program.executor()
        if torch.is_grad_enabled():
            if self.is_root:
                refuse_gradient(arguments)
            if (visit := _VISIT.get()) and visit.trains and visit.attachment is self.attachment:
                raise InputMismatch("its caller wants a gradient")
        result = executor.call(arguments, program.strings)
        if executor.returns_weights:
            # An executor has its own handles on the weights' memory, and eager returns the module's.
            live = dict(zip(map(id, executor.weights.values()), program.weights, strict=True))
            result = map_tensors(result, lambda tensor: live.get(id(tensor), tensor))
        return refuse_backward(result, arguments, program.weights) if torch.is_grad_enabled() else result

    def _run_python(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], refusals: list[tuple[LiveProgram, Error]]
    ) -> Any:
        attachment, outer = self.attachment, _VISIT.get()
        visit = (
            outer
            if outer and outer.attachment is attachment
            else _Visit(attachment, bool(outer and outer.counted))
        )
        was_counted = visit.counted
        try:
            is_renewed = not was_counted and self._settle(visit, args, kwargs, refusals)
        finally:
            # The refusals' tracebacks hold the caller's frame, and with it the arguments.
            refusals.clear()
        if is_renewed:
            return self(*args, **kwargs)
        if self.is_root and attachment.strict and torch.is_grad_enabled():
            refuse_gradient(Signature.of(self.__wrapped__).bind(args, kwargs))
        if self.is_root:
            relay(attachment.relayed)
        token, functions = _VISIT.set(visit), STAND_INS.set(attachment.functions)
        try:
            result = self.eager()(*args, **kwargs)
        finally:
            visit.counted = was_counted
            _VISIT.reset(token)
            STAND_INS.reset(functions)
        if visit is not outer and visit.wanted and attachment.demand:
            attachment.demand.build(visit.wanted)
        return result

    def _settle(
        self,
        visit: _Visit,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        refusals: list[tuple[LiveProgram, Error]],
    ) -> bool:
        """Counts a call that is about to run in Python, unless it was meant to. Raises if it may not.

        Returns true if another bundle has been attached, which the call is to try.
        """
        attachment, demand = self.attachment, self.attachment.demand
        is_meant = self._in_python and all(isinstance(error, InputMismatch) for _, error in refusals)
        if demand and (not is_meant or (self.is_root and torch.is_grad_enabled())):
            try:
                refuse_what_no_build_serves(self, args, kwargs)
            except InputMismatch as obstacle:
                if attachment.strict:
                    raise
                attachment.stats.fell_back(obstacle.message)
                visit.counted = visit.trains = True
                return False
        if is_meant:
            return False
        is_allowed, is_bypass = not attachment.strict, not refusals and attachment.rank is not None
        if refusals:
            program, error = max(refusals, key=lambda each: _nearness(*each))
            is_allowed = is_allowed or isinstance(error, AssumptionMismatch) or _is_foreseen(program, error)
        elif not is_bypass:
            error = attachment.miss
        elif cls := _class_called_directly():
            # That is how a caller asks for eager, so it is no fallback, and nothing is built for it.
            attachment.stats.count("bypasses")
            attachment.stats.warn_once(
                f"{cls}.forward(module, ...) bypasses the compiled code; call module(...)"
            )
            visit.counted = True
            return False
        else:
            is_allowed = True
            error = InputMismatch(
                f"{self.name} was called in a way that the build never saw, which bypasses the compiled code"
            )
        # No build would serve a call that only breaks an assumption.
        if demand and not isinstance(error, AssumptionMismatch):
            if demand.look(miss := Miss(self, args, kwargs, error)):
                return True
            error = error if attachment.rank else copy.copy(attachment.miss)
            # A forward that runs with no visit began while a lookup had its stand-in out.
            if _VISIT.get() or all(each.attachment is not attachment for _, each, _ in _running_forwards()):
                visit.wanted = demand.note(replace(miss, error=error), visit.wanted)
        if not is_allowed:
            raise error
        if is_bypass:
            attachment.stats.count("bypasses")
        advice = "; make such a call inside aotc.record" if is_bypass and not visit.wanted else ""
        attachment.stats.fell_back(error.message + advice)
        visit.counted = True
        return False


def refuse_what_no_build_serves(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises for a call that trains, or that is made in a mode which compiled code does not have."""
    target = forward.target
    for path, module in target.named_modules(prefix=forward.place) if hasattr(target, "modules") else ():
        if module.training:
            raise InputMismatch(
                f"{path or 'the module'} is in training mode", "call .eval(), or aotc.detach to train"
            )
        if any(map(torch.nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise InputMismatch(f"{path or 'the module'} has parameters that are not yet initialised")
    for device in ("cpu", "cuda"):
        refuse_autocast(torch.device(device))
    refuse_transforms()
    if forward.is_root and torch.is_grad_enabled():
        refuse_gradient(Signature.of(forward.__wrapped__).bind(args, kwargs))


def _running_forwards() -> Iterator[tuple[object, Forward, FrameType]]:
    """Each attached module whose own forward is on the stack, with its stand-in and the calling frame."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    for frame, caller in itertools.pairwise(frames):
        module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(forward := getattr(module, "forward", None), Forward):
            yield module, forward, caller


def _class_called_directly() -> str | None:
    """The class of an attached module whose forward was gone around, as by `Net.forward(net, x)`."""
    for module, _, caller in _running_forwards():
        if "forward" in caller.f_code.co_names and caller.f_locals.get("self") is not module:
            return type(module).__name__
    return None


def _is_foreseen(program: LiveProgram, error: Error) -> bool:
    """Whether the build said that such sizes would run in Python."""
    return isinstance(error, GapMismatch) or (isinstance(error, SizeMismatch) and program.has_gaps)


def _nearness(program: LiveProgram, error: Error) -> tuple[bool, ...]:
    return (
        isinstance(error, AssumptionMismatch),
        _is_foreseen(program, error),
        isinstance(error, SizeMismatch),
    )
