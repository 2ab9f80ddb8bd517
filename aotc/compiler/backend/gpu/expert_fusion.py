"""Folds a mixture of experts into few kernels: its router's choice, and the neighbours of its linear layers.

Steps that match no pattern stay as they are, and Inductor fuses those.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from aotc.compiler.backend.gpu.matching import ADD, MUL, RESHAPES, Matcher, either_order
from aotc.compiler.operators import named_arguments
from aotc.ir.plan import Arg, Op, Piece, Ref, tensors_read, writes
from aotc.ops.library import EXPERT_LINEAR
from aotc.quant.family import GPU_KERNELS
from aotc.quant.format import find_format

# It exists only inside a worker. Its arguments are those of `GpuExperts.top_choices`.
TOP_CHOICES = "aotc.top_choices.default"

_SOFTMAX = "aten.softmax.int"
_MOST_WIDTH, _MOST_CHOSEN = 1024, 32  # for one warp, and for a loop that is unrolled


def fuse_experts(piece: Piece, values: Mapping[str, Tensor], device: torch.device) -> Piece:
    """`piece` with `TOP_CHOICES`, and keyword arguments for `GpuExperts.linear` in its experts' steps."""
    fuser = _Fuser(piece, values, device)
    routing = _routing(piece)
    if not routing or fuser.changes_in_place:
        return piece
    for step in piece.steps:
        if step.op == "aten.topk.default" and routing.intersection(writes(step)):
            fuser.take_top(step)
        elif step.op in (_SOFTMAX, "aten.div.Tensor", "aten.to.dtype"):
            fuser.take_shares(step)
        elif step.op == EXPERT_LINEAR:
            fuser.take_linear(step)
        elif step.op == MUL:
            fuser.take_gate(step)
        elif step.op == ADD:
            fuser.take_sum(step)
    return replace(piece, steps=tuple(fuser.steps))


def _routing(piece: Piece) -> set[str]:
    """The tensors on which the choice of experts depends."""
    found: set[str] = set()
    for step in reversed(piece.steps):
        if step.op == EXPERT_LINEAR and isinstance(step.args[3], Ref):
            found.add(step.args[3].name)
        elif found.intersection(writes(step)):
            found.update(tensors_read(step))
    return found


class _Fuser(Matcher):
    def take_top(self, step: Op) -> None:
        """Replaces a top-k of each row, with the softmax before it."""
        given: dict[str, Any] = named_arguments(step)
        scores, chosen = step.args[0], given["k"]
        assert isinstance(scores, Ref)
        example = self.values[scores.name]
        if not (given["largest"] and self._is_last(scores, given["dim"]) and isinstance(chosen, int)):
            return
        width = example.shape[-1]
        if not (isinstance(width, int) and width <= _MOST_WIDTH and 0 < chosen <= _MOST_CHOSEN):
            return
        arguments: dict[str, Any] = {"scores": scores, "chosen": chosen, "dtype": example.dtype}
        # A softmax that is rounded to 16 bits has other ties.
        softmax: Any = self.maker(scores, _SOFTMAX) if example.dtype == torch.float32 else None
        if softmax and self._is_last(softmax.args[0], softmax.args[1]):
            source = self.source(softmax.args[0])
            is_alike = self.values[source.name].dim() == example.dim() == 2
            arguments |= {"scores": source if is_alike else softmax.args[0], "softmax": True}
        self.put(step, Op(TOP_CHOICES, (), step.out, arguments, unpack=True))

    def take_shares(self, step: Op) -> None:
        """Folds into a top-k the softmax of its values or their division by their sum, and a cast."""
        values: Any = step.args[0]
        top = self.maker(values, TOP_CHOICES)
        if not top or top.out[0] != values.name or not writes(step):
            return
        before, after = self.values[values.name], self.values[writes(step)[0]]
        is_open, gone = "shares" not in top.kwargs, [step]
        if step.op == "aten.to.dtype":
            shares, fits = top.kwargs.get("shares"), before.dtype == torch.float32
        elif step.op == _SOFTMAX:
            fits = self._is_last(values, step.args[1]) and after.dtype in (before.dtype, torch.float32)
            shares, fits = "softmax", fits and is_open
        else:
            total: Any = self.only_use(step.args[1])
            is_sum = total and total.op == "aten.sum.dim_IntList" and not total.kwargs
            is_sum = is_sum and total.args in [(values, (dim,), True) for dim in (-1, before.dim() - 1)]
            shares, fits, gone = "fraction", is_sum and is_open, [step, total]
        is_float = self.is_matrix(Ref(writes(step)[0]), self.rows(values), before.shape[-1])
        if fits and is_float and self.uses[values.name] == len(gone):
            arguments: dict[str, Any] = {**top.kwargs, "shares": shares, "dtype": after.dtype}
            self.put(top, replace(top, out=(step.out[0], top.out[1]), kwargs=arguments), gone)

    def take_linear(self, step: Op) -> None:
        """For one token, drops the routing of padding rows, and folds in an RMS norm."""
        x: Any = step.args[0]
        ids: Any = step.args[3]
        if not _has_kernels(step) or not statically_known_true(self.values[ids.name].shape[0] == 1):
            return
        # The only row is the first.
        choice = self.maker(ids, "aten.where.self")
        first = choice and self.maker(choice.args[1], "aten.select.int")
        if choice and first and first.args == (choice.args[2], 0, 0) and self._is_alike(choice.args[2], ids):
            ids = choice.args[2]
        fused: dict[str, Any] = {}
        is_first = self.values[x.name].dim() == 2 and step.args[4] is None
        if is_first and (norm := self.norm(x)):
            fused = {"gain": norm.gain, "epsilon": norm.epsilon, "dtype": self.values[x.name].dtype}
            x = norm.x
        self.put(step, replace(step, args=(x, *step.args[1:3], ids, *step.args[4:]), kwargs=fused))

    def take_gate(self, step: Op) -> None:
        """Folds `activation(first half) * second half` into the experts that gave the halves."""
        gate = self.gate(step)
        linear = gate and self.maker(gate.whole, EXPERT_LINEAR)
        if (
            gate
            and linear
            and _has_kernels(linear)
            and linear.args[4] is None
            and "gate" not in linear.kwargs
        ):
            gated = replace(linear, out=step.out, kwargs=linear.kwargs | {"gate": gate.activation})
            self.put(step, gated, [linear, *gate.steps])

    def take_sum(self, step: Op) -> None:
        """Folds `other + experts` into the experts, for one token."""
        for product, other in either_order(step):
            reshape = self.only_use(product)
            between = [reshape] if reshape and reshape.op in RESHAPES else []
            linear = self.only_use(between[0].args[0] if between else product)
            if not linear or product == other or linear.op != EXPERT_LINEAR or not _has_kernels(linear):
                continue
            made, total = self.values[writes(linear)[0]], Ref(writes(step)[0])
            if linear.args[4] is None or "added" in linear.kwargs or not self._is_alike(other, total):
                continue
            is_row = all(self.is_matrix(each, 1, made.shape[-1]) for each in (total, Ref(writes(linear)[0])))
            if is_row and self.values[total.name].dtype == made.dtype:
                added = replace(linear, out=step.out, kwargs=linear.kwargs | {"added": other})
                return self.put(step, added, [linear, *between])

    def _is_last(self, value: Ref, dim: Arg) -> bool:
        """Whether `value` has rows of floats, which lie along `dim`."""
        shape = self.values[value.name].shape
        return (
            dim in (-1, len(shape) - 1) and bool(shape) and self.is_matrix(value, self.rows(value), shape[-1])
        )

    def _is_alike(self, one: Any, other: Ref) -> bool:
        first, second = self.values[one.name], self.values[other.name]
        sizes = zip(first.shape, second.shape, strict=False)
        is_same = first.dim() == second.dim() and all(statically_known_true(a == b) for a, b in sizes)
        return is_same and first.dtype == second.dtype


def _has_kernels(linear: Op) -> bool:
    """Whether the experts run in aotc's kernels. Those that a format brings take no more arguments."""
    format = linear.args[2]
    return not isinstance(format, str) or find_format(format).kernels.get("cuda", GPU_KERNELS) == GPU_KERNELS
