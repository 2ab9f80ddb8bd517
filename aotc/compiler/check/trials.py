"""Runs compiled code beside the steps of its piece, on several inputs."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.compiler.check.compare import form_difference, gap, value_difference
from aotc.compiler.check.inputs import Inputs
from aotc.compiler.check.packed import may_round
from aotc.compiler.check.reference import Reference, Refused, work
from aotc.compiler.check.sizes import free_symbols, piece_trials, roomy_sizes
from aotc.ir.expr import Expr
from aotc.ir.plan import Piece

_SEEDS = 3  # for an artifact that takes only one or two sets of sizes
_LEAST_TRIALS = 2
# Trials past the least are run while their `work` stays under this: about a tenth of a second.
_BUDGETS = {"cpu": 5e7, "cuda": 1e10}
_OTHER_ROUNDINGS = tuple(itertools.product(range(4), (1, -1)))


class Wrong(Exception):
    """Compiled code did not do what its steps do."""


class NoValidInputs(Exception):
    """The steps refused every input that was made up for them."""


@dataclass(frozen=True)
class Candidate:
    """Code that should equal `piece` with `sizes` fixed. `guards` and `widens` are as in `Artifact`."""

    piece: Piece
    sizes: Mapping[str, int]
    guards: Sequence[Expr]
    widens: Sequence[int]
    run: Callable[[list[Tensor]], Sequence[Tensor]]


def check_piece(candidate: Candidate, device: torch.device, most_terms: float = math.inf) -> None:
    """Raises `Wrong` if the code differs from the steps on any trial. `most_terms` is as for `work`.

    Where a format asks for FP8 activations, code may round them or not, but must do the same on every trial.
    """
    piece = candidate.piece
    try:
        _run_trials(candidate, Reference(piece, device), device, most_terms)
    except Wrong:
        if not any(map(may_round, piece.steps)):
            raise
        _run_trials(candidate, Reference(piece, device, rounds=True), device, most_terms)


def _run_trials(candidate: Candidate, reference: Reference, device: torch.device, most_terms: float) -> None:
    piece = candidate.piece
    inputs = Inputs(piece, device)
    names = free_symbols(piece.inputs, candidate.sizes)
    planned = piece_trials(piece, names, candidate.guards)
    planned += planned[-1:] * (_SEEDS - len(planned))
    done, spent, rate, refusal = 0, 0.0, 0.0, "no sizes meet its guards"
    for seed, free in enumerate([*planned, *roomy_sizes(names, candidate.guards, piece.least)]):
        volume = math.prod(free.values())
        is_dear = spent + rate * volume > _BUDGETS[device.type]
        if done >= _LEAST_TRIALS and (is_dear or seed >= len(planned)):
            continue
        try:
            _try(candidate, inputs, reference, {**candidate.sizes, **free}, seed)
        except Refused as error:
            refusal, inputs = str(error), Inputs(piece, device)
            continue
        cost = work(piece, reference.shapes, most_terms)
        done, spent, rate = done + 1, spent + cost, cost / volume
    if not done:
        raise NoValidInputs(f"no valid inputs were found for it: {refusal}")


def _try(
    candidate: Candidate, inputs: Inputs, reference: Reference, sizes: Mapping[str, int], seed: int
) -> None:
    rounded = candidate.widens if seed % 2 else ()
    while True:
        tensors = inputs.make(sizes, seed, rounded)
        try:
            expected = reference.run(tensors)
        except Refused as error:
            if inputs.avoid(error.step):
                continue
            raise
        if not (any(map(_is_mostly_nan, expected)) and inputs.avoid_nan()):
            break

    at = f"at {' '.join(f'{name}={size}' for name, size in sizes.items())}, " if sizes else ""
    actual = candidate.run(inputs.make(sizes, seed, rounded, narrow=True) if rounded else list(tensors))
    if len(actual) != len(expected):
        raise Wrong(f"{at}it gave {len(actual)} results for {len(expected)}")

    @functools.cache
    def spreads() -> list[Tensor]:
        found = [gap(result, result) for result in expected]
        for noise in _OTHER_ROUNDINGS:
            try:
                moved = reference.run(tensors, noise)
            except Refused:
                continue
            found = [most.maximum(gap(a, b)) for most, a, b in zip(found, moved, expected, strict=True)]
        return found

    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        difference = form_difference(got, wanted)
        if not difference and value_difference(got, wanted, reference.tolerance):
            difference = value_difference(got, wanted, reference.tolerance, spreads()[number])
        if difference:
            raise Wrong(f"{at}result {number} {difference}")


def _is_mostly_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and 2 * int(tensor.isnan().count_nonzero()) > tensor.numel()
