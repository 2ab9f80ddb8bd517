"""Follows a weight's source through its renamings and merges, to the stored row behind each row."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aotc.errors import Error
from aotc.ir.expr import evaluate
from aotc.ir.plan import Merge, Source, View, Weight, source_keys
from aotc.ir.specs.packing import Scheme
from aotc.quant.stored import input_dim
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.packed.matrices import (
    Matrix,
    find_matrices,
    is_packed,
    part_names,
    random_matrices,
    stored_outputs,
)

# A row's id is its matrix's number times this, plus its place in the matrix.
ROWS = 1 << 32


@dataclass(frozen=True)
class PackedWeight:
    """A weight that has yet to be read. `ids` has the id of each row of this rank's slice, by expert."""

    weight: Weight
    matrices: Sequence[Matrix]
    ids: Tensor


def find_packed(checkpoint: Checkpoint, weight: Weight) -> PackedWeight | None:
    """`weight`, if the checkpoint has it quantized. Every tensor of it is checked, and none is read."""
    errors = []
    for source in _sources(checkpoint, weight) if weight.packing else ():
        schemes = dict(_schemes(weight, source))
        if any(is_packed(checkpoint, key, scheme) for key, scheme in schemes.items()):
            walk = _Walk(checkpoint, schemes)
            try:
                return _sliced(weight, walk.matrices, walk.ids(source, _shape(weight), input_dim(weight)))
            except Error as error:
                # Where several sources read one tensor, its shape chooses among them.
                errors.append(error)
    if errors:
        raise errors[0]
    return None


def refuse_absent(checkpoint: Checkpoint, weight: Weight) -> None:
    """Raises if `weight` should be quantized and is not here in any form, naming the codes that it lacks."""
    if not (weight.packing and weight.packing.is_certain):
        return
    pairs = [(key, scheme) for source in weight.sources for key, scheme in _schemes(weight, source) if scheme]
    if any(key in checkpoint for key, _ in pairs):
        return
    beside = [(k, s) for k, s in pairs if any(name in checkpoint for name in part_names(k, s.scales))]
    key, scheme = (beside or pairs)[0]
    raise Error(
        f"{checkpoint.origin} has no tensor {part_names(key, scheme.codes)[0]}",
        "check that the checkpoint is complete and belongs to this model",
    )


def random_packed(weight: Weight, generator: torch.Generator) -> PackedWeight:
    """A made-up weight in the scheme of `weight`."""
    assert weight.packing is not None
    scheme = next(filter(None, weight.packing.schemes))
    shape, flipped = _shape(weight), weight.packing.transposed
    matrices = random_matrices(weight.name, scheme, _upright(shape, flipped), generator)
    return _sliced(weight, matrices, _row_ids(0, _upright(shape, flipped), flipped))


class _Walk:
    """Does to the ids of rows what a source does to tensors. The inputs' dimension has the size 1."""

    def __init__(self, checkpoint: Checkpoint, schemes: dict[str, Scheme | None]) -> None:
        self._checkpoint, self._schemes = checkpoint, schemes
        self.matrices: list[Matrix] = []

    def ids(self, source: Source, shape: tuple[int, ...], axis: int) -> Tensor:
        """`source` must have this shape, where -1 is any size. `axis` is the dimension of its inputs."""
        if isinstance(source, str):
            return self._stored(source, shape, axis)
        if isinstance(source, View):
            return self._viewed(source, axis)
        return (
            self._stacked(source, shape, axis) if source.how == "stack" else self._joined(source, shape, axis)
        )

    def _stored(self, key: str, shape: tuple[int, ...], axis: int) -> Tensor:
        if axis < len(shape) - 2 or len(shape) < 2 or -1 in shape[:-2]:
            raise self._torn(key)
        flipped, scheme = axis == len(shape) - 2, self._schemes[key]
        if scheme and scheme.optional and not is_packed(self._checkpoint, key, scheme):
            scheme = None
        *experts, outputs, inputs = _upright(shape, flipped)
        outputs = stored_outputs(self._checkpoint, key, scheme, flipped) if outputs == -1 else outputs
        first, upright = len(self.matrices), (*experts, outputs, inputs)
        self.matrices += find_matrices(self._checkpoint, key, scheme, upright, flipped)
        return _row_ids(first, upright, flipped)

    def _stacked(self, merge: Merge, shape: tuple[int, ...], axis: int) -> Tensor:
        inner, shape = axis - 1 if merge.dim < axis else axis, shape[: merge.dim] + shape[merge.dim + 1 :]
        first = self.ids(merge.parts[0], shape, inner)
        shape = _with(tuple(first.shape), inner, shape[inner])
        return torch.stack([first, *[self.ids(part, shape, inner) for part in merge.parts[1:]]], merge.dim)

    def _joined(self, merge: Merge, shape: tuple[int, ...], axis: int) -> Tensor:
        if merge.dim == axis:
            raise self._torn(merge)
        ids = torch.cat(
            [self.ids(part, _with(shape, merge.dim, -1), axis) for part in merge.parts], merge.dim
        )
        if shape[merge.dim] not in (-1, ids.shape[merge.dim]):
            names = " and ".join(source_keys(part)[0].removesuffix(".weight") for part in merge.parts)
            raise Error(
                f"{names} in {self._checkpoint.origin} have {ids.shape[merge.dim]} outputs, "
                f"and the model needs {shape[merge.dim]}",
                "check that these weights belong to this model",
            )
        return ids

    def _viewed(self, view: View, axis: int) -> Tensor:
        if view.how == "permute":
            return self.ids(view.part, view.shape, view.args[axis]).permute(view.args)
        if view.how == "narrow" and view.args[0] != axis:
            dim, start, stop = view.args
            return self.ids(view.part, view.shape, axis).narrow(dim, start, stop - start)
        for dim, size in enumerate(view.shape if view.how == "reshape" else ()):
            if size == view.args[axis] and math.prod(view.shape[:dim]) == math.prod(view.args[:axis]):
                return self.ids(view.part, view.shape, dim).reshape(_with(view.args, axis, 1))
        raise self._torn(view)

    def _torn(self, source: Source) -> Error:
        return Error(
            f"{source_keys(source)[0]} in {self._checkpoint.origin} is quantized, "
            "and transformers rearranges its inputs as it loads it, which aotc cannot follow",
            "use the model's unquantized checkpoint",
        )


def _sources(checkpoint: Checkpoint, weight: Weight) -> Sequence[Source]:
    """A tied weight that the checkpoint has in no form is read from those that it is tied to."""
    if not weight.tied:
        return weight.sources
    pairs = [pair for source in weight.sources for pair in _schemes(weight, source)]
    names = [
        name for key, scheme in pairs for name in (key, *(part_names(key, scheme.scales) if scheme else ()))
    ]
    return weight.sources if any(name in checkpoint for name in names) else weight.tied


def _schemes(weight: Weight, source: Source) -> Iterator[tuple[str, Scheme | None]]:
    """Each tensor of `source` with its scheme. A source with other parts than the schemes' has none."""
    assert weight.packing is not None
    keys, schemes = source_keys(source), weight.packing.schemes
    if len(schemes) in (1, len(keys)):
        yield from zip(keys, schemes * (len(keys) // len(schemes)), strict=True)


def _sliced(weight: Weight, matrices: Sequence[Matrix], ids: Tensor) -> PackedWeight:
    axis = input_dim(weight)
    for dim, start, stop in weight.slices:
        ids = ids if dim == axis else ids.narrow(dim, start, stop - start)
    return PackedWeight(weight, matrices, ids.squeeze(axis))


def _row_ids(first: int, shape: tuple[int, ...], flipped: bool) -> Tensor:
    *experts, outputs, _ = shape
    numbers = torch.arange(first, first + math.prod(experts), device="cpu")
    ids = (numbers[:, None] * ROWS + torch.arange(outputs, device="cpu")).view(*experts, outputs, 1)
    return ids.mT if flipped else ids


def _shape(weight: Weight) -> tuple[int, ...]:
    return tuple(evaluate(size, {}) for size in weight.type.shape)


def _upright(shape: tuple[int, ...], flipped: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if flipped else shape


def _with(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
