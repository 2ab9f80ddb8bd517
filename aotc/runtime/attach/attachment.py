"""Puts compiled programs in the place of the forwards of a live module, and counts what misses them."""

import contextvars
import copy
import inspect
import itertools
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from aotc.errors import CacheMiss, Error, InputMismatch
from aotc.modules.containers import map_tensors
from aotc.modules.holders import is_trivial, places_in, root_of
from aotc.modules.marks import STAND_INS
from aotc.modules.signature import Signature
from aotc.modules.subject import find_place, kind_of
from aotc.modules.watch import ABSENT, Watch
from aotc.runtime.attach.function_module import FunctionModule
from aotc.runtime.attach.live import LiveProgram
from aotc.runtime.attach.newcomers import Newcomers
from aotc.runtime.attach.stand_in import STEPPED_ASIDE, StandIn, detached, relay, stand_ins
from aotc.runtime.execute.contract import AssumptionMismatch, GapMismatch, SizeMismatch
from aotc.runtime.execute.inference import (
    refuse_autocast,
    refuse_backward,
    refuse_gradient,
    refuse_transforms,
)
from aotc.runtime.rank import Rank
from aotc.runtime.stats import Stats


@dataclass(frozen=True)
class Miss:
    """A call that no compiled code served, and why."""

    forward: "Forward"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: Error


class Demand(Protocol):
    """Finds or builds code for the calls that miss."""

    def look(self, miss: Miss) -> bool:
        """Whether another bundle has now been attached."""

    def renew(self) -> None:
        """Is called when the model holds modules that it did not, and has the next call look again."""

    def note(self, miss: Miss, wanted: Any) -> Any:
        """Gives what is `wanted` of a build, with this call, which has not yet run. It starts as `None`."""

    def build(self, wanted: Any) -> None:
        """Is called once the outermost call has its result, if something is wanted."""


# These step aside for each build, and another thread may ask for their stats meanwhile.
ON_DEMAND: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


class Attachment:
    """What is attached to one model: a module, an object that holds modules, or a marked function.

    With no `rank`, nothing matched, and every call falls back for the reason `miss`. With `strict`, a call
    that cannot be served raises.
    """

    def __init__(self, model: Any, stats: Stats, *, strict: bool, demand: Demand | None = None) -> None:
        self.model, self.stats, self.strict, self.demand = model, stats, strict, demand
        self.rank: Rank | None = None
        self.miss = CacheMiss("no bundle is looked up while aotc is recording or building")
        # What is served only while the model runs: marked functions, and the modules that a function calls.
        self.functions: dict[Any, Callable[..., Any]] = {}
        self.relayed: list[torch.nn.Module] = []
        # By the id of each target. A module that is taken out of the model is not kept in memory.
        self._forwards = weakref.WeakValueDictionary[int, Forward]()
        self.newcomers: Newcomers | None = None
        if demand:
            ON_DEMAND.add(self)

    def serve(self, rank: Rank | None) -> None:
        """Makes calls go to this bundle's programs, in the place of whatever is attached."""
        root = root_of(self.model)
        borrows = isinstance(root, FunctionModule)
        with detached(self.model):
            places = {target: place for place, target in places_in(root).items()}
            programs: dict[Any, list[LiveProgram]] = {}
            for name, part in rank.manifest.identity.parts.items() if rank else ():
                assert rank is not None
                rank.check_operators(name)
                for place in part.at:
                    target = find_place(root, place, Watch())
                    programs.setdefault(target, []).append(LiveProgram(rank, name, target, place, part.facts))
                    places.setdefault(target, place)
            in_python = _in_python(root, rank, programs) if rank else set()
            # A caller may hold a forward, so each stays the same object from one bundle to the next.
            found = {
                target: self._forwards.get(id(target)) or Forward(self, root, target, place)
                for target, place in places.items()
                if target is root or target in programs or not is_trivial(target)
            }
        self.rank = rank
        self._forwards.update({id(target): forward for target, forward in found.items()})
        for target, forward in found.items():
            forward.take(programs.get(target, []), target in in_python)
        self.functions = {
            t: f for t, f in found.items() if t is not root and (borrows or inspect.isfunction(t))
        }
        self.relayed = [t for t in self.functions if isinstance(t, torch.nn.Module) and root in in_python]
        for other in [] if borrows else stand_ins(self.model):
            if getattr(other, "attachment", None) is not self:
                other.remove()
        for target, forward in found.items():
            # A wrapper that has since been put around the forward stays there.
            if (
                target not in self.functions
                and vars(forward.owner).get("forward", ABSENT) is forward.displaced
            ):
                forward.install()
        # A function's modules are gathered again whenever they change.
        self.newcomers = None if borrows else Newcomers(self.model, programs.keys() - in_python)

    def notice_newcomers(self) -> None:
        """Serves each module that has been put into the model, or else says that it runs in Python."""
        if self.newcomers is None or STEPPED_ASIDE.get() or not self.newcomers.has_changed():
            return
        for place in self.newcomers.take():
            if self.demand:
                return self.demand.renew()
            self.stats.fell_back(
                f"{place} was put in after attach, so no call of it is counted; attach again"
            )


def _in_python(root: Any, rank: Rank, programs: dict[Any, list[LiveProgram]]) -> set[Any]:
    """The modules that the build saw run in Python. If it did not list them, all that no program covers."""
    if (listed := rank.manifest.identity.given.get("in_python")) is not None:
        return {find_place(root, str(place), Watch()) for place in listed}
    covered = {inner for target in programs for inner in places_in(target).values()}
    return set(places_in(root).values()) - covered


@dataclass
class _Visit:
    """An outermost call that runs in Python. It is `counted` while a part of it that fell back is running.

    If it `trains`, none of its parts may run compiled.
    """

    attachment: Attachment
    counted: bool = False
    trains: bool = False
    wanted: Any = None


_VISIT: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar("aotc_visit", default=None)


class Forward(StandIn):
    """Runs the first of its `programs` that serves a call.

    If none does, and the build did not leave it `in_python`, that is a fallback. One with no programs is a
    bypass: compiled code never calls the modules inside it, so these cost a compiled call nothing.
    """

    def __init__(self, attachment: Attachment, root: Any, target: Any, place: str) -> None:
        super().__init__(attachment.model if target is root else target, target)
        self.attachment, self.stats, self.is_root = attachment, attachment.stats, target is root
        self.place, self.name = place, place or kind_of(root)
        self._signature: Signature | None = None
        self.take([], in_python=False)

    def take(self, programs: list[LiveProgram], in_python: bool) -> None:
        """Runs these programs from now on."""
        if programs and self._signature is None:
            self._signature = Signature.of(self.__wrapped__)
        self.programs, self._in_python = programs, in_python
        # The call that led to a build ran in Python, and the next ones will not.
        self.layouts.is_settled = False

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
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
            if _VISIT.get() or not _is_under_a_missed_stand_in(attachment):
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


def _class_called_directly() -> str | None:
    """The class of an attached module whose forward was gone around, as by `Net.forward(net, x)`."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
    for frame, caller in itertools.pairwise(frames):
        if frame.f_code.co_name == "forward" and "forward" in caller.f_code.co_names:
            module = frame.f_locals.get("self")
            is_attached = isinstance(getattr(module, "forward", None), Forward)
            if is_attached and caller.f_locals.get("self") is not module:
                return type(module).__name__
    return None


def _is_under_a_missed_stand_in(attachment: Attachment) -> bool:
    """Whether an attached module's forward is running, as when a lookup had its stand-in out."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    owners = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "forward"]
    stand_ins = [getattr(owner, "forward", None) for owner in owners]
    return any(isinstance(each, Forward) and each.attachment is attachment for each in stand_ins)


def _is_foreseen(program: LiveProgram, error: Error) -> bool:
    """Whether the build said that such sizes would run in Python."""
    return isinstance(error, GapMismatch) or (isinstance(error, SizeMismatch) and program.has_gaps)


def _nearness(program: LiveProgram, error: Error) -> tuple[bool, ...]:
    return (
        isinstance(error, AssumptionMismatch),
        _is_foreseen(program, error),
        isinstance(error, SizeMismatch),
    )


def forwards(model: object) -> list[Forward]:
    """What is attached to `model`, or to any module that it holds."""
    return [each for each in stand_ins(model) if isinstance(each, Forward)]


def attachments(model: object) -> list[Attachment]:
    """The attachment of `model` itself, or else those of its modules."""
    if not (found := forwards(model)):
        return [each for each in ON_DEMAND if each.model is model]
    return list(dict.fromkeys(f.attachment for f in [f for f in found if f.owner is model] or found))
