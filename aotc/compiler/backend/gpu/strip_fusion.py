"""Gives a plain 16-bit linear layer of a few rows to aotc's own kernel, with the gate after it.

Unlike cuBLAS's, that kernel starts early, and leaves the parts of a split sum to the kernel that reads them.
A residual sum and its norm need whole rows, so they make one such kernel.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from aotc.compiler.backend.gpu.head_fusion import SPLIT_HEADS
from aotc.compiler.backend.gpu.matching import ADD, MUL, Matcher, either_order
from aotc.ir.plan import Op, Piece, Ref, writes

# They exist only inside a worker. Their arguments are those of the functions in `strips.py`.
STRIP_LINEAR, SUMMED_NORM = "aotc.strip_linear.default", "aotc.summed_norm.default"

_NORM_ENDS = (MUL, "aten.rms_norm.default", "aten.to.dtype", "aten.type_as.default")
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_NORM = 16384  # columns, which one block holds in registers
_ALIGNMENT = 8  # columns, which the kernel copies at once


def fuse_strips(piece: Piece, values: Mapping[str, Tensor], device: torch.device, most: int) -> Piece:
    """`piece` with a `STRIP_LINEAR` for each `aten.linear` that has at `most` so many rows."""
    fuser = _Fuser(piece, values, device)
    for step in piece.steps:
        if step.op == "aten.linear.default":
            fuser.take_linear(step, most)
        elif step.op == MUL and not fuser.changes_in_place:
            fuser.take_gate(step)
        elif step.op == SPLIT_HEADS:
            fuser.take_heads(step)
    # The last step that ends a norm has all its casts before it.
    has_strips = any(step.op == STRIP_LINEAR for step in fuser.steps)
    for step in fuser.steps[::-1] if has_strips and not fuser.changes_in_place else ():
        fuser.take_norm(step)
    return replace(piece, steps=tuple(fuser.steps))


class _Fuser(Matcher):
    def take_linear(self, step: Op, most: int) -> None:
        given: dict[str, Any] = dict(zip(("x", "weight", "bias"), step.args, strict=False)) | step.kwargs
        x, weight, bias = given["x"], self.values[given["weight"].name], given.get("bias")
        if not writes(step) or weight.dim() != 2 or not all(isinstance(n, int) and n for n in weight.shape):
            return
        (outputs, inputs), rows = weight.shape, self.rows(x)
        if weight.dtype not in _HALVES or inputs % _ALIGNMENT or not weight.is_contiguous():
            return
        is_few = self.has_few_rows(x, most) and self.is_matrix(x, rows, inputs)
        if is_few and (bias is None or self.is_matrix(bias, 1, outputs)):
            self.put(step, Op(STRIP_LINEAR, (), step.out, given))

    def take_gate(self, step: Op) -> None:
        gate = self.gate(step)
        linear = gate and self.maker(gate.whole, STRIP_LINEAR)
        if gate and linear and "gate" not in linear.kwargs:
            fused = Op(STRIP_LINEAR, (), step.out, linear.kwargs | {"gate": gate.activation})
            self.put(step, fused, [linear, *gate.steps])

    def take_norm(self, step: Op) -> None:
        """Makes one kernel of `residual + linear` and the norm of that, if `step` ends one."""
        if step.op not in _NORM_ENDS or not writes(step):
            return
        normed = self.values[writes(step)[0]]
        norm = self.norm(Ref(writes(step)[0])) if normed.dim() else None
        total = norm and self.maker(norm.x, ADD)
        for product, residual in either_order(total) if total else ():
            linear, tensors = self.only_use(product), [self.values[each.name] for each in (product, residual)]
            if not (norm and total and linear) or linear.op != STRIP_LINEAR or "gate" in linear.kwargs:
                continue
            is_alike = all(
                each.dtype == normed.dtype and statically_known_true(sym_eq(each.shape, normed.shape))
                for each in tensors
            )
            if is_alike and normed.shape[-1] <= _WIDEST_NORM and self._is_before(norm.gain, total):
                arguments, names = (product, residual, norm.gain, norm.epsilon), (*total.out, *step.out)
                self.put(linear, replace(linear, kwargs=linear.kwargs | {"in_parts": True}))
                return self.put(total, Op(SUMMED_NORM, arguments, names, unpack=True), [step])

    def _is_before(self, value: Ref, step: Op) -> bool:
        """Whether `value` is there by the time that `step` runs."""
        return not any(value.name in writes(later) for later in self.steps[self.steps.index(step) :])

    def take_heads(self, step: Op) -> None:
        """Has the kernel for heads add up the parts of its projection."""
        linear = self.only_use(step.args[0])
        if linear and linear.op == STRIP_LINEAR:
            for each in (linear, step):
                self.put(each, replace(each, kwargs=each.kwargs | {"in_parts": True}))
