"""Folds into a linear layer of one row its neighbours: an RMS norm before it, and a gate or a sum after.

Each of those would be a kernel that leaves the GPU's memory idle. Inductor cannot fuse into our kernels.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aotc.compiler.backend.gpu.matching import ADD, MUL, Matcher, either_order
from aotc.ir.plan import Op, Piece, Ref, writes
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.quant.format import find_format

# It exists only inside a worker. Its arguments are a `format`, and those of `GpuKernels.row_linear`.
ROW_LINEAR = "aotc.row_linear.default"
LINEARS = ("aten.linear.default", QUANTIZED_LINEAR)


def fuse_rows(
    piece: Piece, values: Mapping[str, Tensor], device: torch.device, is_settled: bool = False
) -> Piece:
    """`piece` with each linear of one row as a `ROW_LINEAR`. `values` has an example of every tensor.

    If its weights are settled, as `overlap.py` has it, a plain linear that feeds another one leads it.
    """
    fuser = _Fuser(piece, values, device)
    for step in piece.steps:
        if step.op in LINEARS:
            fuser.take_linear(step)
        elif step.op == MUL and not fuser.changes_in_place:
            fuser.take_gate(step)
        elif step.op == ADD and not fuser.changes_in_place:
            fuser.take_sum(step)
    for step in fuser.steps if is_settled else ():
        earlier = fuser.maker(step.kwargs["x"], ROW_LINEAR) if step.op == ROW_LINEAR else None
        if earlier and "format" not in earlier.kwargs:
            fuser.put(earlier, replace(earlier, kwargs=earlier.kwargs | {"leads": True}))
    return replace(piece, steps=tuple(fuser.steps))


class _Fuser(Matcher):
    def take_linear(self, step: Op) -> None:
        """Replaces a linear, if it has one row and there is a kernel for its weight."""
        names = ("x", "weight", "format", "bias") if step.op == QUANTIZED_LINEAR else ("x", "weight", "bias")
        given: dict[str, Any] = dict(zip(names, step.args, strict=False)) | step.kwargs
        if step.op != QUANTIZED_LINEAR:
            shape = tuple(self.values[given["weight"].name].shape)
            given["weight"] = (given["weight"],)
        elif "cuda" in find_format(given["format"]).kernels:
            shape = len(self.values[given["weight"][0].name]), int(self.values[given["x"].name].shape[-1])
        else:
            return
        if not writes(step) or len(shape) != 2 or not all(isinstance(size, int) and size for size in shape):
            return
        bias = given.get("bias")
        if self.is_matrix(given["x"], 1, shape[1]) and (bias is None or self.is_matrix(bias, 1, shape[0])):
            dtype = self.values[given["x"].name].dtype
            norm = None if self.changes_in_place else self.norm(given["x"])
            self._put(step, given | (norm._asdict() if norm else {}) | {"dtype": dtype}, [])

    def take_gate(self, step: Op) -> None:
        """Folds `activation(first half) * second half` into the linear that gave the halves."""
        gate = self.gate(step)
        linear = gate and self.maker(gate.whole, ROW_LINEAR)
        if gate and linear and not {"gate", "added"} & linear.kwargs.keys():
            self._put(step, linear.kwargs | {"gate": gate.activation}, [linear, *gate.steps])

    def take_sum(self, step: Op) -> None:
        """Folds `other + linear` into the linear."""
        for product, other in either_order(step):
            linear = self.only_use(product)
            if linear is None or linear.op != ROW_LINEAR or "added" in linear.kwargs:
                continue
            made, total = self.values[product.name], Ref(writes(step)[0])
            is_alike = all(self.is_matrix(each, 1, made.shape[-1]) for each in (total, other))
            if is_alike and self.values[total.name].dtype == made.dtype:
                return self._put(step, linear.kwargs | {"added": other}, [linear])

    def _put(self, step: Op, arguments: Mapping[str, Any], gone: list[Op]) -> None:
        shape = tuple(map(int, self.values[writes(step)[0]].shape))
        self.put(step, Op(ROW_LINEAR, (), step.out, {**arguments, "shape": shape}), gone)
