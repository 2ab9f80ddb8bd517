"""Runs a program: picks the variant whose contract a call meets, and runs its steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from aotc.bundle.errors import InputMismatch
from aotc.bundle.plan import Program, Variant
from aotc.runtime.artifacts import Runner
from aotc.runtime.contract import Contract
from aotc.runtime.pieces import PieceRunner
from aotc.runtime.stats import Stats
from aotc.runtime.steps import Bound, Scope, Values, bind_steps


@dataclass(frozen=True)
class _Choice:
    variant: Variant
    contract: Contract
    run: Bound


class Executor:
    """A program with its steps resolved. `weights` holds its weights once set up, laid out for pieces."""

    def __init__(
        self,
        program: Program,
        weights: Values,
        device: torch.device,
        artifact: Callable[[str], Runner],
        ops: Mapping[str, Callable[..., Any]],
        stats: Stats,
    ) -> None:
        self.weights, self._stats = weights, stats
        pieces = {name: PieceRunner(piece, device, artifact, stats) for name, piece in program.pieces.items()}
        scope = Scope(device, ops, pieces)
        self._choices = [
            _Choice(variant, Contract(variant, device), bind_steps(variant.steps, scope, weights))
            for variant in program.variants
        ]
        self._parameters = tuple(program.variants[0].arguments)
        self._sizes = {
            size for piece in program.pieces.values() for a in piece.artifacts for size in a.sizes.values()
        }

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
                size = values[choice.variant.batch[0]] if choice.variant.batch else 1
                self._stats.served(str(size) if size in self._sizes else "dynamic")
                values.update(self.weights)
                return choice.run(values)
            refusals.append((len(values), problem))
        # The variant that matched most of the call has the most telling objection.
        _, problem = max(refusals, key=lambda refusal: refusal[0])
        raise InputMismatch(problem, "add such a call to example_inputs and build again")
