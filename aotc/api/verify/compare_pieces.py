"""Runs each artifact beside the steps that it was compiled from, on real calls, to find the piece at fault.

`aotc.checker` has run the same artifacts on made-up inputs, in a process that may crash. Only this sees the
model's real weights and activations, and the way in which the runtime passes them.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from unittest import mock

import torch

from aotc.cache.manifest import rank_programs
from aotc.compiler.check.compare import gap
from aotc.compiler.check.packed import may_round
from aotc.ir.plan import Call, walk
from aotc.runtime.execute.artifacts import ArtifactCall
from aotc.runtime.execute.pieces import PieceRunner
from aotc.runtime.rank import Rank

# Relative L2 distances from eager in float32. A GPU's float32 convolutions round as float16 does.
_TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
_CUDA_FLOAT32 = 5e-3


@dataclass(frozen=True)
class Comparison:
    """One call of an artifact, and how far its results were from those of torch's kernels.

    One that `may_round` its activations to FP8 is compared with kernels that do not.
    """

    program: str
    piece: str
    modules: tuple[str, ...]
    file: str
    distance: float
    may_round: bool


def tolerance_for(dtype: str, device: str) -> float:
    """The largest `distance` from eager that rounding explains."""
    tolerance = _TOLERANCES.get(dtype, _TOLERANCES["float32"])
    return max(tolerance, _CUDA_FLOAT32) if device == "cuda" else tolerance


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 distance. It is infinite if the shapes differ, or the values that are not finite."""
    if actual.shape != expected.shape:
        return torch.inf
    wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
    actual, expected = actual.to("cpu", wide), expected.to("cpu", wide)
    return float(gap(actual, expected).norm() / expected[expected.isfinite()].norm().clamp(min=1e-6))


@contextlib.contextmanager
def audit() -> Iterator[list[Comparison]]:
    """Gives a list that gains an entry each time that a model loaded inside calls a piece's artifact."""
    comparisons: list[Comparison] = []
    plain = Rank.artifact

    def artifact(rank: Rank, file: str) -> ArtifactCall:
        compiled, place = plain(rank, file), _place(rank, file)
        if place is None:
            return compiled
        name, call = place
        piece = rank.program(name).pieces[call.piece]
        steps = PieceRunner(replace(piece, artifacts=()), rank.device, rank.artifact, rank.stats)
        # A weight that the artifact widens as it reads it may come in 16 bits. The steps need float32.
        widened = {place for each in piece.artifacts for place in each.widens}
        rounds = rank.device.type == "cuda" and any(map(may_round, piece.steps))

        def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            # A capture cannot read values, and a real run comes just before it.
            if rank.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return compiled(tensors)
            expected = steps([each.float() if at in widened else each for at, each in enumerate(tensors)])
            results = compiled(tensors)
            worst = max(map(distance, results, expected))
            comparisons.append(Comparison(name, call.piece, call.modules, file, worst, rounds))
            return results

        return run

    with mock.patch.object(Rank, "artifact", artifact):
        yield comparisons


def _place(rank: Rank, file: str) -> tuple[str, Call] | None:
    """The program and the first call of the piece that has this artifact. An attention kernel has none."""
    for name in rank_programs(rank.manifest, rank.group.rank if rank.group else 0):
        program = rank.program(name)
        for step in walk(tuple(step for variant in program.variants for step in variant.steps)):
            if isinstance(step, Call) and file in [
                each.file for each in program.pieces[step.piece].artifacts
            ]:
                return name, step
    return None
