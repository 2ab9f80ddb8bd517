"""Runs a program: picks the variant whose contract a call meets, and runs its steps."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from aotc.errors import InputMismatch
from aotc.ir.expr import Expr, evaluate
from aotc.ir.plan import Op, Program, Return, Step, tensors_read, walk, writes
from aotc.ir.specs.programs import ModuleSpec
from aotc.modules.caches import OPTIONAL
from aotc.runtime.execute.artifacts import ArtifactCall
from aotc.runtime.execute.contract import (
    AssumptionMismatch,
    AssumptionProblem,
    Contract,
    GapMismatch,
    GapProblem,
    SizeMismatch,
    SizeProblem,
    with_texts,
)
from aotc.runtime.execute.pieces import PieceRunner
from aotc.runtime.execute.replay import Replayer
from aotc.runtime.execute.steps import ARGUMENTS, MODULE_TEXTS, Bound, Scope, Values, bind_steps, conform
from aotc.runtime.stats import Stats

_RECORD_IT = "make such a call under aotc.record, or add it to example_inputs, and build again"


@dataclass(frozen=True)
class Setting:
    """What the executors of one rank share. `sizes` are the batch sizes that have code of their own."""

    device: torch.device
    artifact: Callable[[str], ArtifactCall]
    stats: Stats
    sizes: Collection[int]


@dataclass(frozen=True)
class _BoundVariant:
    contract: Contract
    leading: Expr
    fixed: tuple[dict[str, int], ...] | None
    run: Bound
    replay: Bound | None


class Executor:
    """A program with its steps resolved. With a `replayer`, calls of a listed size run as CUDA graphs."""

    def __init__(
        self,
        program: Program,
        weights: dict[str, torch.Tensor],
        ops: Mapping[str, Callable[..., object]],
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
        self._variants = [
            _BoundVariant(
                Contract(variant, device, weights),
                next((type.shape[0] for type in variant.inputs.values() if type.shape), 1),
                # Code for any batch size is dynamic code, whichever other sizes it fixes.
                variant.fixed and tuple(each for each in variant.fixed if each.keys() >= {*variant.batch}),
                bind_steps(variant.steps, scope, ready),
                bind_steps(variant.steps, replaying, ready) if replaying else None,
            )
            for variant in program.variants
        ]
        self.returns_weights = any(_may_return(variant.steps, weights) for variant in program.variants)
        self._parameters = tuple(program.variants[0].arguments)
        self._optional = {n: None for n, arg in program.variants[0].arguments.items() if arg == OPTIONAL}
        self._generates = isinstance(program.spec, ModuleSpec) and program.spec.generates

    def run(self, *args: object) -> Any:
        """The program's result for arguments in the order of its parameters."""
        return self.call(dict(zip(self._parameters, args, strict=True)))

    def call(self, arguments: Mapping[str, object], texts: Mapping[str, str] | None = None) -> Any:
        """The program's result for arguments by name. `texts` are a live module's strings, by digest."""
        refusals = []
        if self._optional:
            arguments = {**self._optional, **arguments}
        for variant in self._variants:
            values: Values = {MODULE_TEXTS: texts, ARGUMENTS: arguments}
            problem = variant.contract.match(arguments, values)
            if problem is None:
                size = evaluate(variant.leading, values)
                listed = variant.fixed is None and size in self._setting.sizes
                # A loop, since `any` would make a generator on every call.
                for sizes in variant.fixed or ():
                    if listed := sizes.items() <= values.items():
                        break
                self._setting.stats.served(str(size) if listed else "dynamic")
                values.update(self.weights)
                run = variant.run
                # A graph's buffers are shared, so only one stream may use them.
                if listed and variant.replay and self._replayer and self._replayer.gpu.on_default_stream():
                    run = variant.replay
                if not torch.is_grad_enabled():
                    return run(values)
                with torch.no_grad():
                    return run(values)
            refusals.append((problem, values))
        # The variant that matched most of the call has the most telling objection.
        problem, values = max(
            refusals, key=lambda each: (isinstance(each[0], AssumptionProblem | GapProblem), len(each[1]))
        )
        if isinstance(problem, AssumptionProblem):
            raise AssumptionMismatch(
                with_texts(problem, values), "attach the module, which runs such a call in Python"
            )
        kind = SizeMismatch if isinstance(problem, SizeProblem) else InputMismatch
        is_foreseen = self._generates or isinstance(problem, GapProblem)
        raise (GapMismatch if is_foreseen else kind)(with_texts(problem, values), _RECORD_IT)


def _may_return(steps: tuple[Step, ...], names: Iterable[str]) -> bool:
    """Whether a result may be one of these tensors itself, which `add_` or `to` may give back."""
    reached = set(names)
    for step in walk(steps):
        if isinstance(step, Return) and reached.intersection(tensors_read(step)):
            return True
        if isinstance(step, Op) and reached.intersection(tensors_read(step)):
            reached.update(writes(step))
    return False
