"""Makes one kernel of all that lies between a joined projection and attention, for a few tokens.

That is the norms of the queries and keys, RoPE, and the copies that give each of the three its own tensor.
Inductor takes up to three launches, which cost more than their work.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from aotc.compiler.backend.gpu.matching import ADD, MUL, RESHAPES, SLICE, Matcher, Norm, either_order
from aotc.compiler.backend.gpu.row_fusion import LINEARS
from aotc.ir.plan import Arg, Const, Op, Piece, Ref, reads, writes
from aotc.ops.dispatch import dtype_name

# It exists only inside a worker. Its arguments are those of `heads.split_heads`.
SPLIT_HEADS = "aotc.split_heads.default"

_CAT, _TRANSPOSE = "aten.cat.default", "aten.transpose.int"


class _Heads(NamedTuple):
    """A result that is some `columns` of a `projection` as heads, normed, and rotated by `angles`."""

    name: str
    projection: Ref
    columns: range
    norm: Norm | None
    angles: tuple[Ref, Ref] | None


def fuse_heads(piece: Piece, values: Mapping[str, Tensor], device: torch.device, most: int) -> Piece:
    """`piece` with a `SPLIT_HEADS` for the results that it can make, for at `most` so many tokens."""
    finder = _Finder(piece, values, device)
    found = [] if finder.changes_in_place else filter(None, map(finder.heads, dict.fromkeys(piece.outputs)))
    for q, k, v in itertools.permutations(found, 3):
        if finder.has_few_rows(q.projection, most) and (arguments := _arguments(q, k, v, values)):
            names = {each.name: f"{each.name}:heads" for each in (q, k, v)}
            step = Op(SPLIT_HEADS, arguments, tuple(names.values()), unpack=True)
            outputs = tuple(names.get(name, name) for name in piece.outputs)
            return replace(piece, steps=_needed((*piece.steps, step), outputs), outputs=outputs)
    return piece


def _needed(steps: Sequence[Op], outputs: Sequence[str]) -> tuple[Op, ...]:
    """`steps` less those whose results nothing reads. One with no result, such as a check, stays."""
    names, kept = set(outputs), []
    for step in reversed(steps):
        if not writes(step) or names.intersection(writes(step)):
            names.update(reads(step))
            kept.append(step)
    return tuple(reversed(kept))


def _arguments(q: _Heads, k: _Heads, v: _Heads, values: Mapping[str, Tensor]) -> tuple[Arg, ...] | None:
    """Those of `SPLIT_HEADS`, if it computes these three."""
    _, counts, sizes = zip(*[values[each.name].shape for each in (q, k, v)], strict=True)
    starts = [each.columns.start for each in (q, k, v)] + [values[q.projection.name].shape[-1]]
    is_whole = q.projection == k.projection == v.projection
    is_whole = is_whole and starts == [0, q.columns.stop, k.columns.stop, v.columns.stop]
    epsilons = {each.norm.epsilon for each in (q, k) if each.norm} or {0.0}
    is_alike = len(set(sizes)) == len(epsilons) == 1 and counts[1] == counts[2] and q.angles == k.angles
    if not is_whole or not is_alike or v.norm or v.angles:
        return None
    gains = tuple(each.norm.gain if each.norm else None for each in (q, k))
    return (
        q.projection,
        counts,
        gains,
        epsilons.pop(),
        q.angles,
        Const("dtype", dtype_name(values[q.name].dtype)),
    )


class _Finder(Matcher):
    def heads(self, name: str) -> _Heads | None:
        """How the result `name` is made, if it is `[tokens, heads, size]` of a linear layer's columns."""
        turned = self._swapped(Ref(name), 0, 1)
        first = self.maker(turned, "aten.select.int")
        if not first or first.args[1:] != (0, 0) or self.values[name].dim() != 3:
            return None
        (tokens, count, size), dtype = self.values[name].shape, self.values[name].dtype
        if not self._has_shape(first.args[0], 1, count, tokens, size):
            return None

        # The norm may come before the heads are moved in front of the tokens, or after.
        value, angles = self._rotated(first.args[0], tokens)
        norm = self.norm(value)
        value = self._swapped(norm.x if norm else value, 1, 2)
        if not self._has_shape(value, 1, tokens, count, size):
            return None
        if not norm and (norm := self.norm(value)):
            value = norm.x
        while step := self.maker(value, *RESHAPES):
            value = step.args[0]
        cut = self.maker(value, SLICE)
        if not cut or not (columns := self.columns(cut)) or not self.is_matrix(value, tokens, count * size):
            return None
        projection: Any = cut.args[0]
        if not self.maker(projection, *LINEARS) or self.values[projection.name].dtype != dtype:
            return None
        return _Heads(name, projection, columns, norm, angles)

    def _rotated(self, value: Any, tokens: int) -> tuple[Any, tuple[Ref, Ref] | None]:
        """What `value` is before RoPE, with the cosines and sines. RoPE may leave the last columns alone."""
        if not (parts := self._joined(value)):
            return self._rotation(value, tokens) or (value, None)
        rotation = self._rotation(parts[0], tokens)
        if rotation and self._has_shape(parts[0], *self.values[value.name].shape):
            return rotation
        head, tail = self.maker(rotation and rotation[0], SLICE), self.maker(parts[1], SLICE)
        if rotation and head and tail and head.args[0] == tail.args[0]:
            rotary, size = (self.values[each.name].shape[-1] for each in (parts[0], value))
            is_cut = (self.columns(head), self.columns(tail)) == (range(rotary), range(rotary, size))
            if is_cut and self._has_shape(head.args[0], *self.values[value.name].shape):
                return head.args[0], rotation[1]
        return value, None

    def _rotation(self, value: Any, tokens: int) -> tuple[Any, tuple[Ref, Ref]] | None:
        """`x` and the angles, if `value` is `x * cos + cat(-(second half of x), first half of x) * sin`."""
        total, shape = self.maker(value, ADD), self.values[value.name].shape
        for terms in either_order(total) if total else ():
            straight, crossed = (self.maker(term, MUL) for term in terms)
            if not straight or not crossed:
                continue
            for (x, cos), (turned, sin) in itertools.product(either_order(straight), either_order(crossed)):
                are_angles = all(self._has_shape(each, 1, 1, tokens, shape[-1]) for each in (cos, sin))
                if are_angles and self._has_shape(x, *shape) and self._is_turned(turned, x):
                    return x, (self.source(cos), self.source(sin))
        return None

    def _is_turned(self, value: Ref, x: Ref) -> bool:
        parts = self._joined(value)
        negated = parts and self.maker(parts[0], "aten.neg.default")
        if not parts or not negated:
            return False
        cuts = [self.maker(each, SLICE) for each in (negated.args[0], parts[1])]
        return [cut and self.half(cut, x) for cut in cuts] == [1, 0]

    def _joined(self, value: Arg) -> Any:
        """The two tensors of four dimensions that `value` joins along the last."""
        step = self.maker(value, _CAT)
        parts = step.args[0] if step and step.args[1:] in ((-1,), (3,)) else None
        return parts if isinstance(parts, tuple) and len(parts) == 2 else None

    def _swapped(self, value: Arg, *dims: int) -> Any:
        """What `value` is a transpose of, in these dimensions."""
        step = self.maker(value, _TRANSPOSE)
        return step.args[0] if step and step.args[1:] in (dims, dims[::-1]) else None

    def _has_shape(self, value: Arg, *shape: int) -> bool:
        """Whether `value` is floats of this shape, on the device, whose last dimension is fixed."""
        if not isinstance(value, Ref) or not isinstance(shape[-1], int):
            return False
        own = self.values[value.name].shape
        fits = len(own) == len(shape) and all(map(statically_known_true, map(operator.eq, own, shape)))
        return fits and self.is_matrix(value, self.rows(value), shape[-1])
