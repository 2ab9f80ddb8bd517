"""Runs a program on the weights of a live module, for as long as that module is as it was traced."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aotc.bundle.errors import CacheMiss, InputMismatch
from aotc.bundle.miss import phrase
from aotc.ops.dispatch import dtype_name
from aotc.ops.facts import ABSENT, Watch, member
from aotc.ops.stamps import tensors_stamp, with_stamp
from aotc.ops.subject import changed_facts
from aotc.runtime.executor import Executor
from aotc.runtime.rank import Rank


class LiveProgram:
    """One program, bound to one module or function."""

    def __init__(self, rank: Rank, name: str, target: Any, place: str, facts: Mapping[str, Any]) -> None:
        self._rank, self._name, self._target, self._place, self._facts = rank, name, target, place, facts
        self._lock = threading.Lock()
        self._unchanged: Callable[[], bool] = lambda: False
        self._executor: Executor | None = None
        self.weights: list[torch.Tensor] = []
        self.has_gaps = rank.program(name).meta["has_gaps"]

    def executor(self) -> Executor:
        """An executor that is right for the module as it is now. Raises if none can be."""
        if not self._unchanged():
            with self._lock:
                self._bind()
        assert self._executor is not None
        return self._executor

    def _path(self, inner: str) -> str:
        return ".".join(filter(None, (self._place, inner))) or "the module"

    def _bind(self) -> None:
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
        live = self._live_weights(watch)
        # These keep the memory that compiled code was given, so no later tensor can take its address.
        self.weights, held = list(live.values()), [tensor.detach() for tensor in live.values()]
        same = self._executor is not None and all(map(_is, held, self._executor.weights.values()))
        if not same:
            self._executor = self._rank.bind(self._name, dict(zip(live, held, strict=True)), {}, replay=True)
        unchanged, weights = watch.checker(), self.weights
        in_place = with_stamp(lambda: tensors_stamp(weights), lambda: all(map(_is, weights, held)))
        self._unchanged = lambda: unchanged() and in_place()

    def _live_weights(self, watch: Watch) -> dict[str, torch.Tensor]:
        rank, weights = self._rank, {}
        for name, weight in rank.program(self._name).weights.items():
            tensor = member(self._target, weight.name, watch)
            device = torch.device("cpu") if weight.type.host else rank.device
            if tensor is ABSENT and weight.stored:
                tensor = rank.constants(self._name)[weight.name].to(device)
            found = "missing"
            if isinstance(tensor, torch.Tensor):
                plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
                found = (
                    f"{dtype_name(tensor.dtype)}{list(tensor.shape)} on {tensor.device}"
                    if plain
                    else "no plain tensor"
                )
            built = f"{weight.type.dtype}{list(weight.type.shape)} on {device}"
            if found != built:
                raise CacheMiss(
                    f"{self._path(weight.name)} is {found}, and was built as {built}",
                    "undo the change, or build and attach again",
                )
            weights[name] = tensor
        return weights


def _is(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and one.dtype == other.dtype and one.is_set_to(other)
