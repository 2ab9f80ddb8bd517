"""Finds patterns among the steps of a piece, and replaces them, for the passes that fuse GPU kernels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from aotc.compat.private_torch import schema_of
from aotc.compiler.backend.compat.any_size import example_of
from aotc.ir.plan import Arg, Op, Piece, Ref, operands, writes
from aotc.ops.dispatch import find_op

MUL, ADD, SLICE = "aten.mul.Tensor", "aten.add.Tensor", "aten.slice.Tensor"
RESHAPES = ("aten.reshape.default", "aten.view.default", "aten.unsqueeze.default")

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = ("aten.to.dtype", "aten.to.dtype_layout", "aten.type_as.default", "aten._to_copy.default")


class Norm(NamedTuple):
    """`x * rsqrt(mean(x ** 2) + epsilon) * gain`, along the last dimension."""

    x: Ref
    gain: Ref
    epsilon: float


class Gate(NamedTuple):
    """`activation(first half) * second half` of each row of `whole`, which only `steps` read."""

    whole: Ref
    activation: str
    steps: list[Op]


class Matcher:
    """Edits a list of `steps`. `values` has an example of every tensor.

    A step that nothing reads any more may stay, since Inductor drops it.
    """

    def __init__(self, piece: Piece, values: Mapping[str, Tensor], device: torch.device) -> None:
        self.steps, self.values, self._device = list(piece.steps), values, device
        self.changes_in_place = any(
            step.op.startswith("aten.") and schema_of(find_op(step.op)).is_mutable for step in piece.steps
        )
        self._makers = {name: step for step in piece.steps for name in writes(step)}
        read = [arg.name for step in piece.steps for arg in operands(step) if isinstance(arg, Ref)]
        self.uses = Counter([*piece.outputs, *read])

    def put(self, old: Op, new: Op, gone: Sequence[Op] = ()) -> None:
        """Puts `new` in the place of `old`, and removes the steps that are `gone`."""
        self.steps = [new if s is old else s for s in self.steps if not any(s is other for other in gone)]
        self._makers.update(dict.fromkeys(writes(new), new))

    def maker(self, value: Arg, *ops: str) -> Op | None:
        """The step that made `value`, if it is one of `ops`."""
        step = self._makers.get(value.name) if isinstance(value, Ref) else None
        return step if step and step.op in ops else None

    def only_use(self, value: Arg) -> Op | None:
        """The step that made `value`, if only one step reads it."""
        return self._makers.get(value.name) if isinstance(value, Ref) and self.uses[value.name] == 1 else None

    def rows(self, value: Ref) -> int:
        """How many rows `value` has, which may be a symbolic number."""
        return math.prod(self.values[value.name].shape[:-1])

    def has_few_rows(self, value: Ref, most: int) -> bool:
        """Whether `value` is traced with at `most` so many rows. A number that depends on data may be any."""
        rows = self.rows(value)
        return not has_free_unbacked_symbols(rows) and 0 < example_of(rows) <= most

    def is_matrix(self, value: Arg, rows: int, size: int) -> bool:
        """Whether `value` is so many `rows` of `size` floats, on the device, at every size."""
        if not isinstance(value, Ref):
            return False
        tensor = self.values[value.name]
        fits = statically_known_true((tensor.shape or (1,))[-1] == size)
        fits = fits and statically_known_true(self.rows(value) == rows)
        return fits and tensor.dtype in _FLOATS and tensor.device == self._device

    def source(self, value: Any, dtype: torch.dtype = torch.float32) -> Any:
        """`value` before any reshapes that keep its rows, and any casts to float32 or `dtype`."""
        while step := self.maker(value, *_CASTS, *RESHAPES):
            made = self.values[value.name]
            is_exact = step.op in RESHAPES or made.dtype in (torch.float32, dtype)
            if not (is_exact and self.is_matrix(step.args[0], self.rows(value), (made.shape or (1,))[-1])):
                break
            value = step.args[0]
        return value

    def norm(self, normed: Ref) -> Norm | None:
        """What `normed` is the RMS norm of. That has the same rows, but may have another shape and dtype."""
        dtype, rows = self.values[normed.name].dtype, self.rows(normed)
        size = self.values[normed.name].shape[-1]
        last = self.maker(self.source(normed, dtype), MUL, "aten.rms_norm.default")
        found: list[tuple[Arg, Arg, Arg]] = []
        if last and last.op != MUL and len(last.args) == 4 and last.args[1] == (size,):
            found.append((last.args[0], last.args[2], last.args[3]))
        for unit, gain in either_order(last) if last and last.op == MUL else ():
            scaled = self.maker(self.source(unit, dtype), MUL)
            for x, factor in either_order(scaled) if scaled else ():
                found.append((x, gain, self._epsilon(factor, x, rows)))
        for x, gain, epsilon in found:
            if isinstance(epsilon, float) and self.is_matrix(x, rows, size) and self.is_matrix(gain, 1, size):
                return Norm(self.source(x), self.source(gain), epsilon)
        return None

    def gate(self, product: Op) -> Gate | None:
        """The gate that the multiplication `product` ends."""
        for opened, second in either_order(product):
            activation = self.only_use(opened)
            name = activation and _gate_name(activation)
            if not activation or not name:
                continue
            low, high = self.only_use(activation.args[0]), self.only_use(second)
            if low is None or high is None or not low.op == high.op == SLICE:
                continue
            whole: Any = low.args[0]
            if self.uses[whole.name] == 2 and (self.half(low, whole), self.half(high, whole)) == (0, 1):
                return Gate(whole, name, [low, high, activation])
        return None

    def columns(self, cut: Op) -> range | None:
        """The columns that the slice `cut` takes, if it takes neighbouring ones of every row."""
        given: list[Any] = [*cut.args, *(None, 0, None, None, 1)[len(cut.args) :]]
        whole, dim, start, stop, step = given
        assert isinstance(whole, Ref)
        shape = self.values[whole.name].shape
        if cut.kwargs or dim not in (-1, len(shape) - 1) or step != 1 or not isinstance(shape[-1], int):
            return None
        if isinstance(start, int | None) and isinstance(stop, int | None):
            return range(shape[-1])[start:stop]
        return None

    def half(self, cut: Op, whole: Ref) -> int | None:
        """0 or 1, if the slice `cut` is that half of each row of `whole`."""
        if cut.args[0] != whole or not (taken := self.columns(cut)):
            return None
        is_half = 2 * len(taken) == self.values[whole.name].shape[-1]
        return {0: 0, len(taken): 1}.get(taken.start) if is_half else None

    def _epsilon(self, factor: Arg, x: Arg, rows: int) -> Arg:
        """`epsilon`, if `factor` is `rsqrt(mean(x ** 2) + epsilon)` for each row of `x`."""
        root = self.maker(factor, "aten.rsqrt.default")
        total = root and self.maker(root.args[0], ADD)
        mean = total and self.maker(total.args[0], "aten.mean.dim")
        square = mean and self.maker(mean.args[0], "aten.pow.Tensor_Scalar")
        if not (total and mean and square) or total.kwargs or mean.kwargs or square.args[1] != 2:
            return None
        is_whole = self.is_matrix(factor, rows, 1) and self.source(square.args[0]) == self.source(x)
        return total.args[1] if is_whole else None


def either_order(step: Op) -> list[tuple[Any, Any]]:
    """The two tensors of a plain sum or product, both ways round."""
    is_plain = len(step.args) == 2 and not step.kwargs and all(isinstance(arg, Ref) for arg in step.args)
    return [(step.args[0], step.args[1]), (step.args[1], step.args[0])] if is_plain and writes(step) else []


def _gate_name(step: Op) -> str | None:
    if step.op == "aten.gelu.default" and step.kwargs == {"approximate": "tanh"}:
        return "gelu"
    return "silu" if step.op == "aten.silu.default" else None
