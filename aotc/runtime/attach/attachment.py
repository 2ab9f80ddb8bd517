"""Puts compiled programs in the place of the forwards of a live module, and takes them out again."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aotc.errors import CacheMiss, InputMismatch
from aotc.modules.containers import map_tensors
from aotc.modules.marks import STAND_INS
from aotc.modules.signature import Signature, forward_of
from aotc.modules.subject import find_place
from aotc.modules.watch import ABSENT, Watch
from aotc.runtime.attach.copies import forget_copies, keep_copies_plain
from aotc.runtime.attach.live import LiveProgram
from aotc.runtime.execute.contract import AssumptionMismatch, SizeMismatch
from aotc.runtime.execute.inference import (
    refuse_autocast,
    refuse_backward,
    refuse_gradient,
    refuse_transforms,
)
from aotc.runtime.rank import Rank
from aotc.runtime.stats import Stats


class Attachment:
    """What is attached to one model: a module, or a marked function.

    With no `rank`, nothing matched, and every call falls back for the reason `miss`. With `strict`, a call
    that cannot be served raises. `rebuild`, if given, gets each call of the model that fell back.
    """

    def __init__(
        self,
        model: Any,
        rank: Rank | None,
        stats: Stats,
        *,
        strict: bool = True,
        miss: str = "",
        rebuild: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None,
    ) -> None:
        self.stats, self.strict, self.rank, self.miss, self.rebuild = stats, strict, rank, miss, rebuild
        self.stale = False
        self.functions: dict[Any, Callable[..., Any]] = {}
        root = model if isinstance(model, torch.nn.Module) else model.__wrapped__
        programs = {}
        for name, part in rank.manifest.identity.parts.items() if rank else ():
            assert rank is not None
            rank.check_operators(name)
            for place in part.at:
                target = find_place(root, place, Watch())
                programs[target] = LiveProgram(rank, name, target, place, part.facts)
        self._forwards = {model: Forward(self, root, programs.pop(root, None), is_root=True)}
        for target, program in programs.items():
            holder = self._forwards if isinstance(target, torch.nn.Module) else self.functions
            holder[target] = Forward(self, target, program, is_root=False)

    def install(self) -> None:
        """Makes calls go to the compiled programs."""
        for owner, forward in self._forwards.items():
            vars(owner)["forward"] = forward
            if isinstance(owner, torch.nn.Module):
                keep_copies_plain(owner, forward, forward.displaced)

    def remove(self) -> None:
        """Gives every module the forward that it had."""
        for owner, forward in self._forwards.items():
            forget_copies(owner, forward)
            if vars(owner).get("forward") is forward:
                del vars(owner)["forward"]
                if forward.displaced is not ABSENT:
                    vars(owner)["forward"] = forward.displaced


class Forward:
    """Stands in for one forward or marked function. The root has one even if it is not compiled."""

    def __init__(
        self, attachment: Attachment, target: Any, program: LiveProgram | None, is_root: bool
    ) -> None:
        self.attachment, self._target, self._program, self.is_root = attachment, target, program, is_root
        self.displaced = vars(target).get("forward", ABSENT)
        # transformers reads the signature of a model's forward.
        self.__wrapped__ = forward_of(target)
        # torch.export reads this before it makes the call that is refused with the reason.
        self.__code__ = getattr(self.__wrapped__, "__code__", None)
        self._signature = Signature.of(self.__wrapped__)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        attachment = self.attachment
        if self._program is None and attachment.rank is not None:
            return self._run_python(args, kwargs)
        try:
            if self._program is None or attachment.rank is None:
                raise CacheMiss(attachment.miss)
            arguments = self._signature.bind(args, kwargs)
            refuse_autocast(attachment.rank.device)
            refuse_transforms()
            executor = self._program.executor()
            if self.is_root and torch.is_grad_enabled():
                refuse_gradient(arguments)
            result = executor.call(arguments, self._program.strings)
            if executor.returns_weights:
                # An executor has its own handles on the weights' memory, and eager returns the module's.
                live = dict(zip(map(id, executor.weights.values()), self._program.weights, strict=True))
                result = map_tensors(result, lambda tensor: live.get(id(tensor), tensor))
            return (
                refuse_backward(result, arguments, self._program.weights)
                if torch.is_grad_enabled()
                else result
            )
        except (CacheMiss, InputMismatch) as error:
            # The build said that such sizes would run in Python.
            foreseen = isinstance(error, SizeMismatch) and self._program and self._program.has_gaps
            if attachment.strict and not foreseen and not isinstance(error, AssumptionMismatch):
                raise
            attachment.stats.fell_back(error.message)
            # No build would serve a call that only breaks an assumption.
            attachment.stale |= not isinstance(error, AssumptionMismatch)
        return self._run_python(args, kwargs)

    def _run_python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attachment = self.attachment
        if not self.is_root:
            return self._eager()(*args, **kwargs)
        if attachment.strict:
            refuse_gradient(self._signature.bind(args, kwargs))
        token = STAND_INS.set(attachment.functions)
        try:
            result = self._eager()(*args, **kwargs)
        finally:
            STAND_INS.reset(token)
        if attachment.stale and attachment.rebuild:
            attachment.stale = False
            attachment.rebuild(args, kwargs)
        return result

    def _eager(self) -> Callable[..., Any]:
        if self.displaced is ABSENT and isinstance(self._target, torch.nn.Module):
            return types.MethodType(type(self._target).forward, self._target)
        return self.__wrapped__

    def __reduce__(self) -> tuple[Any, ...]:
        """What a copy gets where the user's own wrapper holds this forward."""
        if self.displaced is ABSENT:
            return functools.partial, (type(self._target).forward, self._target)
        return functools.partial, (self.displaced,)


def attachments(model: object) -> list[Attachment]:
    """What is attached to `model` or to any module in it."""
    owners = model.modules() if isinstance(model, torch.nn.Module) else [model]
    forwards = [getattr(owner, "__dict__", {}).get("forward") for owner in owners]
    return list(dict.fromkeys(forward.attachment for forward in forwards if isinstance(forward, Forward)))


@contextlib.contextmanager
def detached(model: object) -> Iterator[None]:
    """Takes out whatever is attached to `model` for a while."""
    found = attachments(model)
    for attachment in found:
        attachment.remove()
    try:
        yield
    finally:
        for attachment in found:
            attachment.install()
