"""Runs a program: picks the variant whose contract a call meets, and runs its steps."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from aotc.bundle.errors import InputMismatch
from aotc.bundle.expr import Expr, evaluate
from aotc.bundle.plan import Program
from aotc.runtime.artifacts import Runner
from aotc.runtime.contract import Contract, SizeMismatch, SizeProblem
from aotc.runtime.pieces import PieceRunner
from aotc.runtime.replay import Replayer
from aotc.runtime.stats import Stats
from aotc.runtime.steps import Bound, Scope, Values, bind_steps, conform


@dataclass(frozen=True)
class Setting:
    """What the executors of one rank share. `sizes` are the batch sizes that have code of their own."""

    device: torch.device
    artifact: Callable[[str], Runner]
    stats: Stats
    sizes: Collection[int]


@dataclass(frozen=True)
class _Choice:
    contract: Contract
    leading: Expr
    run: Bound
    replay: Bound | None


class Executor:
    """A program with its steps resolved. With a `replayer`, calls of a listed size run as CUDA graphs."""

    def __init__(
        self,
        program: Program,
        weights: Values,
        ops: Mapping[str, Callable[..., Any]],
        setting: Setting,
        replayer: Replayer | None = None,
    ) -> None:
        self.weights, self._setting, self._replayer = weights, setting, replayer
        device = setting.device
        pieces = {
            n: PieceRunner(p, device, setting.artifact, setting.stats) for n, p in program.pieces.items()
        }
        scope = Scope(device, ops, pieces)
        replaying = replayer and replace(scope, replay=partial(replayer.bind, weights.keys()))
        ready = [name for name, tensor in weights.items() if conform(tensor) is tensor]
        self._choices = [
            _Choice(
                Contract(variant, device),
                next((type.shape[0] for type in variant.inputs.values() if type.shape), 1),
                bind_steps(variant.steps, scope, ready),
                bind_steps(variant.steps, replaying, ready) if replaying else None,
            )
            for variant in program.variants
        ]
        self._parameters = tuple(program.variants[0].arguments)

    def run(self, *args: Any) -> Any:
        """The program's result for arguments in the order of its parameters."""
        return self.call(dict(zip(self._parameters, args, strict=True)))

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """The program's result for arguments by name."""
        refusals = []
        for choice in self._choices:
            values: Values = {}
            problem = choice.contract.match(arguments, values)
            if problem is None:
                size = evaluate(choice.leading, values)
                listed = size in self._setting.sizes
                self._setting.stats.served(str(size) if listed else "dynamic")
                values.update(self.weights)
                # A graph's buffers are shared, so only one stream may use them.
                if listed and choice.replay and self._replayer and self._replayer.gpu.on_default_stream():
                    return choice.replay(values)
                return choice.run(values)
            refusals.append((len(values), problem))
        # The variant that matched most of the call has the most telling objection.
        _, problem = max(refusals, key=lambda refusal: refusal[0])
        kind = SizeMismatch if isinstance(problem, SizeProblem) else InputMismatch
        raise kind(str(problem), "add such a call to example_inputs and build again")
