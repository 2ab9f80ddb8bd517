"""Makes up seeded inputs for a piece, and narrows their ranges until its steps accept them."""

import math
import re
from collections.abc import Collection, Mapping

import torch

from aotc.compiler.check.packed import packed_weight
from aotc.compiler.check.repeated import BLOCK, repeated
from aotc.compiler.operators import base_name, is_ours
from aotc.ir.expr import evaluate, symbols
from aotc.ir.plan import Op, Piece, Ref, TensorType, leaves, tensors_read, writes
from aotc.ops.dispatch import find_dtype

INDEXING = re.compile(
    r".*(index|gather|scatter|embedding|expert|take|put|one_hot|loss|unpool|repeat_inter).*"
)
PRODUCTS = re.compile(r"(aotc\.\w+_)?linear|matmul|b?mm|conv.*")
# Ranges of integers, tried in turn. The first is not for indices, and the last is for divisors.
_RANGES = ((-100, 100), (0, 1000), (0, 64), (0, 16), (0, 4), (0, 2), (0, 1), (1, 100), (1, 2))
_BOOLEAN_RANGES = ((0, 2), (0, 1), (1, 2))


class Inputs:
    """The inputs of one piece. Weights are scaled so that activations keep their size."""

    def __init__(self, piece: Piece, device: torch.device) -> None:
        self._types, self._device = piece.inputs, device
        self._origins = {name: {name} for name in piece.inputs}
        self._ranges = {name: _ranges(kind) for name, kind in piece.inputs.items() if _is_integer(kind)}
        self._scales: dict[str, float] = {}
        self._positive: set[str] = set()
        self._large: dict[tuple[object, ...], torch.Tensor] = {}
        self._packed = {step.out: weight for step in piece.steps if (weight := packed_weight(step))}
        self._large_packed: dict[tuple[int, bool], dict[str, torch.Tensor]] = {}
        for step in piece.steps:
            origins = set().union(*[self._origins[name] for name in tensors_read(step)])
            self._origins |= dict.fromkeys(writes(step), origins)
            if INDEXING.fullmatch(base_name(step)):
                for name in origins:
                    if self._types[name].dtype in ("int32", "int64"):
                        self._ranges[name] = _RANGES[1:]
            if PRODUCTS.fullmatch(base_name(step)) and step.out not in self._packed:
                self._scale_weight(step)
        for weight in self._packed.values():
            self._ranges = {name: each for name, each in self._ranges.items() if name not in weight.names}

    def make(
        self, sizes: Mapping[str, int], seed: int, rounded: Collection[int] = (), narrow: bool = False
    ) -> list[torch.Tensor]:
        """A tensor for each input. Those at the `rounded` places fit bfloat16, and come in it if `narrow`."""
        tensors, packed = [], self._make_packed(seed)
        for place, (name, kind) in enumerate(self._types.items()):
            if name in packed:
                tensors.append(packed[name])
                continue
            shape = [evaluate(size, sizes) for size in kind.shape]
            device = torch.device("cpu") if kind.host else self._device
            count = math.prod(shape)
            is_large = count > BLOCK and _is_fixed(kind)
            # A product reads all of its weight, so all trials share one that is in memory already.
            is_shared = is_large and name in self._scales
            key = (name, name in self._positive, place in rounded, place in rounded and narrow)
            if key in self._large:
                tensors.append(self._large[key])
                continue
            # A GPU draws a large activation in far less time than the host.
            is_drawn_there = count > BLOCK and not is_large and name not in self._ranges
            generator = torch.Generator(device if is_drawn_there else "cpu")
            generator.manual_seed(place if is_shared else 1000 * (seed + 1) + place)
            values = self._draw(name, BLOCK if is_large else count, generator)
            if place in rounded:
                values = values.bfloat16() if narrow else values.bfloat16().float()
            tensors.append(repeated(values, shape, device) if is_large else values.view(shape).to(device))
            if is_shared:
                self._large[key] = tensors[-1]
        return tensors

    def avoid(self, step: Op) -> bool:
        """Changes the ranges of the integers that reach a step which raised. False if none is left to try."""
        reaching = {origin for name in tensors_read(step) for origin in self._origins[name]}
        open_to_change = [name for name in self._ranges if name in reaching and len(self._ranges[name]) > 1]
        # A mask is seldom the cause, and one of a single value would hide the rest of the piece.
        changed = [name for name in open_to_change if self._types[name].dtype != "bool"] or open_to_change
        for name in changed:
            self._ranges[name] = self._ranges[name][1:]
            self._large = {key: tensor for key, tensor in self._large.items() if key[0] != name}
        return bool(changed)

    def avoid_nan(self) -> bool:
        """Makes vectors such as variances positive, or else every input. False if all were already."""
        vectors = {name for name, kind in self._types.items() if len(kind.shape) < 2 and _is_fixed(kind)}
        before = len(self._positive)
        self._positive |= vectors if vectors - self._positive else self._types.keys()
        return len(self._positive) > before

    def _make_packed(self, seed: int) -> dict[str, torch.Tensor]:
        """The tensors of every packed weight. As with plain ones, all trials share one that is large."""
        tensors: dict[str, torch.Tensor] = {}
        for number, weight in enumerate(self._packed.values()):
            positive = weight.names[0] in self._positive
            made = self._large_packed.get((number, positive))
            made = made or weight.make(self._types, 1000 * seed + 500 + number, positive, self._device)
            if made[weight.names[0]].numel() > BLOCK:
                self._large_packed[number, positive] = made
            tensors |= made
        return tensors

    def _scale_weight(self, step: Op) -> None:
        # Experts take their weight in a list.
        weight = next(leaves(step.args[1:2]), None) if is_ours(step) else (*step.args, None, None)[1]
        for name in self._origins[weight.name] if isinstance(weight, Ref) else ():
            kind = self._types[name]
            if len(kind.shape) < 2 or not _is_fixed(kind):
                continue
            terms = kind.shape[1:] if base_name(step).startswith("conv") else kind.shape[-1:]
            shrunk = max(math.prod(evaluate(size, {}) for size in terms), 1) ** -0.5
            self._scales.setdefault(name, shrunk)

    def _draw(self, name: str, count: int, generator: torch.Generator) -> torch.Tensor:
        dtype = find_dtype(self._types[name].dtype)
        if name in self._ranges:
            low, high = self._ranges[name][0]
            # Distinct where they can be: which of two writes to one place wins is not defined.
            if dtype != torch.bool and count <= high - low:
                return (torch.randperm(high - low, generator=generator)[:count] + low).to(dtype)
            return torch.randint(low, high, (count,), generator=generator).to(dtype)
        wide = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
        if name in self._positive:
            values = (
                torch.rand(count, generator=generator, dtype=wide, device=generator.device) * 0.75 + 0.125
            )
        else:
            values = torch.randn(count, generator=generator, dtype=wide, device=generator.device)
        return values.mul_(self._scales.get(name, 1.0)).to(dtype)


def _is_integer(kind: TensorType) -> bool:
    return "int" in kind.dtype or kind.dtype == "bool"


def _is_fixed(kind: TensorType) -> bool:
    return not symbols(*kind.shape)


def _ranges(kind: TensorType) -> tuple[tuple[int, int], ...]:
    return _BOOLEAN_RANGES if kind.dtype == "bool" else _RANGES
