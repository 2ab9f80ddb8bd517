"""Runs a program on the weights of a live module, for as long as that module is as it was traced."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aotc.cache.miss import phrase
from aotc.errors import CacheMiss, InputMismatch
from aotc.ir.plan import Program, Weight
from aotc.ir.specs.programs import ModuleSpec
from aotc.modules.facts import changed_facts
from aotc.modules.modes import asker, is_question
from aotc.modules.paths import follow, member
from aotc.modules.stamps import tensors_stamp, with_stamp
from aotc.modules.watch import ABSENT, Watch
from aotc.ops.dispatch import dtype_name
from aotc.runtime.attach.generating import captured_inside, member_ops, refuse_capture
from aotc.runtime.attach.layouts import handle_on, lay_out
from aotc.runtime.attach.mirrors import Mirror
from aotc.runtime.attach.sharing import shared_weights
from aotc.runtime.execute.executor import Executor
from aotc.runtime.execute.orders import weight_orders
from aotc.runtime.execute.steps import conform
from aotc.runtime.locks import Depth, new_lock
from aotc.runtime.rank import Rank


class LiveProgram:
    """One program, bound to one module or function."""

    def __init__(self, rank: Rank, name: str, target: object, place: str, facts: Mapping[str, Any]) -> None:
        self._rank, self._name, self._target, self._place, self._facts = rank, name, target, place, facts
        self.device, self._lock = rank.device, new_lock(Depth.BINDING)
        self._answers = Answers(facts)
        # Kept as one, since another thread may bind again, to tensors of its own, at any moment.
        self._bound: tuple[Callable[[], bool], Executor] | None = None
        self.weights: list[torch.Tensor] = []
        self.strings: dict[str, str] = {}
        spec = rank.program(name).spec_as(ModuleSpec)
        self.has_gaps = spec.has_gaps or spec.generates
        self._captured = frozenset[str]()

    def executor(self) -> Executor:
        """An executor that is right for the module and torch's modes as they are now. Raises if none is."""
        if self._answers.asked:
            self._answers.check()
        bound = self._bound
        if bound is None or not bound[0]():
            with self._lock:
                bound = self._bound = self._bind()
        if self._captured:
            refuse_capture(self._captured)
        return bound[1]

    def _path(self, inner: str) -> str:
        return ".".join(filter(None, (self._place, inner))) or "the module"

    def _bind(self) -> tuple[Callable[[], bool], Executor]:
        watch, target = Watch(), self._target
        modules = target.named_modules() if isinstance(target, torch.nn.Module) else ()
        for path, module in modules:
            if watch.entry(vars(module), "training"):
                raise InputMismatch(
                    f"{self._path(path)} is in training mode", "call .eval(), or aotc.detach to train"
                )
        if found := list(changed_facts(target, self._place, self._facts, watch)):
            raise CacheMiss(
                f"{self._path('')} has changed since it was built, in {', '.join(map(phrase, found[:5]))}",
                "undo the change, or build and attach again",
            )
        live, mirrors = self._live_weights(watch)
        orders = weight_orders(self._rank.program(self._name))
        can_lay_out = lay_out(target, {live[name]: order for name, order in orders.items()})
        # These keep the memory that compiled code was given, so no later tensor can take its address.
        self.weights, held = list(live.values()), list(map(handle_on, live.values()))
        self.strings, self._captured = watch.strings, captured_inside(target, self._facts)
        executor = self._bound and self._bound[1]
        if not executor or not all(map(_is, held, executor.weights.values())):
            weights = dict(zip(live, held, strict=True))
            executor = self._rank.bind(self._name, weights, member_ops(target), replay=True)
        # Of some tensors, the trace read no more than the shape.
        read = (*watch.tensors.values(), *self.weights, *[mirror.tensor for mirror in mirrors])
        tensors = list({id(t): t for t in read if _is_plain(t)}.values())
        unchanged, seen = watch.checker(), list(map(handle_on, tensors))
        in_place = with_stamp(lambda: tensors_stamp(tensors), lambda: all(map(_is, tensors, seen)))

        def is_ready() -> bool:
            if not unchanged() or not in_place() or (can_lay_out and can_lay_out()):
                return False
            for mirror in mirrors:
                mirror.refresh()
            return True

        return is_ready, executor

    def _live_weights(self, watch: Watch) -> tuple[dict[str, torch.Tensor], list[Mirror]]:
        rank, program, weights, mirrors = self._rank, self._rank.program(self._name), {}, []
        shared = functools.cache(lambda: shared_weights(program))
        for name, weight in program.weights.items():
            tensor = _live_tensor(program, weight, self._target, watch)
            device = torch.device("cpu") if weight.type.host else rank.device
            if tensor is ABSENT and weight.stored:
                tensor = rank.constants(self._name)[weight.name].to(device)
            if _stayed_behind(tensor, device) and name not in shared():
                mirrors.append(Mirror(tensor, device))
                tensor = mirrors[-1].copy
            found = "missing"
            if isinstance(tensor, torch.Tensor):
                described = f"{dtype_name(tensor.dtype)}{list(tensor.shape)} on {tensor.device}"
                found = described if _is_plain(tensor) else "no plain tensor"
            built = f"{weight.type.dtype}{list(weight.type.shape)} on {device}"
            if found != built:
                raise CacheMiss(
                    f"{self._path(weight.name)} is {found}, and was built as {built}",
                    "undo the change, or build and attach again",
                )
            weights[name] = tensor
        return weights, mirrors


class Answers:
    """What torch answered a trace that asked for its modes. It must give each call the same."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.asked = [(fact, asker(fact), built) for fact, built in facts.items() if is_question(fact)]

    def check(self) -> None:
        """Raises if an answer is another now."""
        for fact, ask, built in self.asked:
            if ask() != built:
                hint = "call it under torch.no_grad()" if fact == "torch.is_grad_enabled()" else None
                raise InputMismatch(
                    f"the forward depends on {fact}, which is {ask()}, and was built as {built}",
                    hint or "undo the change, or build and attach again",
                )


def _live_tensor(program: Program, weight: Weight, target: object, watch: Watch) -> Any:
    """What the live module or function has for one of a program's weights, or `ABSENT`."""
    path = program.spec_as(ModuleSpec).paths.get(weight.name)
    return follow(path, target, watch) if path else member(target, weight.name, watch)


def borrowed_tensors(program: Program, module: object) -> dict[str, torch.Tensor] | None:
    """A live module's tensors for a load that needs no more of it, or `None` if it must be attached."""
    found = {name: _live_tensor(program, weight, module, Watch()) for name, weight in program.weights.items()}
    found = {name: tensor for name, tensor in found.items() if tensor is not ABSENT}
    # A load would copy such a tensor, and a write to the copy would not reach the module.
    if any(conform(found[name]) is not found[name] for name in shared_weights(program) & found.keys()):
        return None
    return {program.weights[name].name: tensor for name, tensor in found.items()}


def _stayed_behind(tensor: object, device: torch.device) -> bool:
    return type(tensor) is torch.Tensor and _is_plain(tensor) and tensor.is_cpu and device.type != "cpu"


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _is(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.device != other.device or one.dtype != other.dtype:
        return False
    return one.shape == other.shape if one.is_meta else one.is_set_to(other)
