"""Runs a piece on the artifact that fits the sizes of each call."""

from collections.abc import Callable

import torch

from aotc.ir.expr import evaluate
from aotc.ir.plan import Piece, Ref, Return
from aotc.runtime.execute.artifacts import ArtifactCall
from aotc.runtime.execute.steps import Bound, Scope, bind_steps, conform
from aotc.runtime.stats import Stats

_MOST_SIZES_REMEMBERED = 1024


class PieceRunner:
    """One piece. Where no artifact fits, as at `-O0`, torch's own kernels run its steps."""

    def __init__(
        self, piece: Piece, device: torch.device, artifact: Callable[[str], ArtifactCall], stats: Stats
    ) -> None:
        self._piece, self._device, self._artifact, self._stats = piece, device, artifact, stats
        self._places: dict[str, tuple[int, int]] = {}
        for index, tensor in enumerate(piece.inputs.values()):
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, str):
                    self._places.setdefault(size, (index, dim))
        self._chosen: dict[tuple[int, ...], ArtifactCall | None] = {}
        self._steps: Bound | None = None

    def __call__(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        sizes = tuple([tensors[index].shape[dim] for index, dim in self._places.values()])
        try:
            runner = self._chosen[sizes]
        except KeyError:
            if len(self._chosen) >= _MOST_SIZES_REMEMBERED:
                self._chosen.clear()
            runner = self._chosen[sizes] = self._choose(dict(zip(self._places, sizes, strict=True)))
        return runner(tensors) if runner else self._interpret(tensors, sizes)

    def _choose(self, sizes: dict[str, int]) -> ArtifactCall | None:
        if 0 in sizes.values():
            return None
        for artifact in self._piece.artifacts:
            if artifact.sizes.items() <= sizes.items() and all(evaluate(g, sizes) for g in artifact.guards):
                return self._artifact(artifact.file)
        return None

    def _interpret(self, tensors: list[torch.Tensor], sizes: tuple[int, ...]) -> list[torch.Tensor]:
        piece = self._piece
        if piece.artifacts:
            cause = "an empty tensor" if 0 in sizes else "sizes outside those that its code was compiled for"
            self._stats.fell_back(f"a piece was given {cause}")
        if self._steps is None:
            end = Return(tuple(Ref(name) for name in piece.outputs))
            self._steps = bind_steps((*piece.steps, end), Scope(self._device, {}, {}))
        # What compiled code would have widened as it read it.
        widened = {place for artifact in piece.artifacts for place in artifact.widens}
        tensors = [tensor.float() if place in widened else tensor for place, tensor in enumerate(tensors)]
        values = dict(zip((*piece.inputs, *self._places), (*tensors, *sizes), strict=True))
        # Compiled code never returns a view of its input, so a result must not be one here either.
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        results = [conform(result) for result in self._steps(values)]
        return [r.clone() if r.untyped_storage().data_ptr() in given else r for r in results]
