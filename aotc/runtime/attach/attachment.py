"""Puts compiled programs in the place of the forwards of a live module, and counts what misses them."""

import contextvars
import itertools
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from aotc.errors import CacheMiss, Error, InputMismatch
from aotc.modules.containers import map_tensors
from aotc.modules.holders import is_trivial, places_in, root_of
from aotc.modules.marks import STAND_INS
from aotc.modules.signature import Signature
from aotc.modules.subject import find_place, kind_of
from aotc.modules.watch import Watch
from aotc.runtime.attach.live import LiveProgram
from aotc.runtime.attach.stand_in import StandIn, stand_ins
from aotc.runtime.execute.contract import AssumptionMismatch, SizeMismatch
from aotc.runtime.execute.inference import (
    refuse_autocast,
    refuse_backward,
    refuse_gradient,
    refuse_transforms,
)
from aotc.runtime.rank import Rank
from aotc.runtime.stats import Stats

# Is given a module or a marked function, and the arguments that it was called with.
Rebuild: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]


class Attachment:
    """What is attached to one model: a module, an object that holds modules, or a marked function.

    With no `rank`, nothing matched, and every call falls back for the reason `miss`. With `strict`, a call
    that cannot be served raises. `rebuild`, if given, gets each outermost call in which something fell back.
    """

    def __init__(
        self,
        model: Any,
        rank: Rank | None,
        stats: Stats,
        *,
        strict: bool = True,
        miss: str = "",
        rebuild: Rebuild | None = None,
    ) -> None:
        self.stats, self.strict, self.rank, self.miss, self.rebuild = stats, strict, rank, miss, rebuild
        root = root_of(model)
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
        self.functions: dict[Any, Callable[..., Any]] = {}
        self._forwards: list[Forward] = []
        for target, place in places.items():
            if target is root or target in programs or not is_trivial(target):
                owner = model if target is root else target
                name = place or kind_of(root)
                forward = Forward(self, owner, target, name, programs.get(target, []), target in in_python)
                forward.is_root = target is root
                if target is root or isinstance(target, torch.nn.Module):
                    self._forwards.append(forward)
                else:
                    self.functions[target] = forward

    def install(self) -> None:
        """Makes calls go to the compiled programs."""
        for forward in self._forwards:
            forward.install()

    def remove(self) -> None:
        """Gives every module the forward that it had."""
        for forward in self._forwards:
            forward.remove()


def _in_python(root: Any, rank: Rank, programs: dict[Any, list[LiveProgram]]) -> set[Any]:
    """The modules that the build saw run in Python. If it did not list them, all that no program covers."""
    if (listed := rank.manifest.identity.given.get("in_python")) is not None:
        return {find_place(root, str(place), Watch()) for place in listed}
    covered = {inner for target in programs for inner in places_in(target).values()}
    return set(places_in(root).values()) - covered


@dataclass
class _Visit:
    """An outermost call that runs in Python. It is `counted` while a part of it that fell back is running."""

    attachment: Attachment
    counted: bool = False
    stale: bool = False


_VISIT: contextvars.ContextVar[_Visit | None] = contextvars.ContextVar("aotc_visit", default=None)


class Forward(StandIn):
    """Runs the first of its `programs` that serves a call.

    If none does, and the build did not leave it `in_python`, that is a fallback. One with no programs is a
    bypass: compiled code never calls the modules inside it, so these cost a compiled call nothing.
    """

    is_root = False

    def __init__(
        self,
        attachment: Attachment,
        owner: Any,
        target: Any,
        name: str,
        programs: list[LiveProgram],
        in_python: bool,
    ) -> None:
        super().__init__(owner, target)
        self.attachment, self.name, self.programs, self._in_python = attachment, name, programs, in_python
        self._signature = Signature.of(self.__wrapped__) if programs else None

    def __call__(self, *args: object, **kwargs: object) -> Any:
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
        rank = self.attachment.rank
        assert rank is not None and self._signature is not None
        arguments = self._signature.bind(args, kwargs)
        refuse_autocast(rank.device)
        refuse_transforms()
        executor = program.executor()
        if self.is_root and torch.is_grad_enabled():
            refuse_gradient(arguments)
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
        if not was_counted:
            self._count(visit, refusals)
        # The refusals' tracebacks hold the caller's frame, and with it the arguments.
        refusals.clear()
        if self.is_root and attachment.strict and torch.is_grad_enabled():
            refuse_gradient(Signature.of(self.__wrapped__).bind(args, kwargs))
        token, functions = _VISIT.set(visit), STAND_INS.set(attachment.functions)
        try:
            result = self.eager()(*args, **kwargs)
        finally:
            visit.counted = was_counted
            _VISIT.reset(token)
            STAND_INS.reset(functions)
        if visit is not outer and visit.stale and attachment.rebuild:
            attachment.rebuild(self.owner, args, kwargs)
        return result

    def _count(self, visit: _Visit, refusals: list[tuple[LiveProgram, Error]]) -> None:
        """Counts a call that is about to run in Python, unless it was meant to. Raises if it may not."""
        attachment, stale = self.attachment, True
        if self._in_python and all(isinstance(error, InputMismatch) for _, error in refusals):
            return
        if refusals:
            program, error = max(refusals, key=lambda each: _nearness(*each))
            # No build would serve a call that only breaks an assumption.
            stale = not isinstance(error, AssumptionMismatch)
            if attachment.strict and stale and not _is_foreseen(program, error):
                refusals.clear()
                raise error
            reason = error.message
        elif attachment.rank is None:
            reason = attachment.miss
        else:
            attachment.stats.count("bypasses")
            if _is_eager_on_purpose():
                visit.counted = True
                return
            reason = (
                f"{self.name} was called in a way that the build never saw, which bypasses the compiled "
                "code; make such a call inside aotc.record"
            )
        attachment.stats.fell_back(reason)
        visit.counted, visit.stale = True, visit.stale or stale


def _is_eager_on_purpose() -> bool:
    """Whether code outside an attached module went around its forward, as `Net.forward(net, x)` does."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    for frame, caller in itertools.pairwise(frames):
        if frame.f_code.co_name == "forward" and "forward" in caller.f_code.co_names:
            module = frame.f_locals.get("self")
            is_attached = isinstance(getattr(module, "forward", None), Forward)
            if is_attached and caller.f_locals.get("self") is not module:
                return True
    return False


def _is_foreseen(program: LiveProgram, error: Error) -> bool:
    """Whether the build said that such sizes would run in Python."""
    return isinstance(error, SizeMismatch) and program.has_gaps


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
    found = forwards(model)
    return list(dict.fromkeys(f.attachment for f in [f for f in found if f.owner is model] or found))
