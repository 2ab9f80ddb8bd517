"""Folds into a linear layer of one row its neighbours: an RMS norm before it, and a gate or a sum after.

Each of those would be a kernel that leaves the GPU's memory idle. Inductor cannot fuse into our kernels.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from aotc.compat.private_torch import schema_of
from aotc.ir.plan import Arg, Op, Piece, Ref, leaves, writes
from aotc.ops.dispatch import find_op
from aotc.ops.library import QUANTIZED_LINEAR
from aotc.quant.format import find_format

# It exists only inside a worker. Its arguments are a `format`, and those of `GpuKernels.row_linear`.
ROW_LINEAR = "aotc.row_linear.default"
LINEARS = ("aten.linear.default", QUANTIZED_LINEAR)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = ("aten.to.dtype", "aten.to.dtype_layout", "aten.type_as.default", "aten._to_copy.default")
_RESHAPES = ("aten.reshape.default", "aten.view.default", "aten.unsqueeze.default")
_MUL, _ADD = "aten.mul.Tensor", "aten.add.Tensor"


def fuse_rows(piece: Piece, values: Mapping[str, Tensor], device: torch.device) -> Piece:
    """`piece` with each linear of one row as a `ROW_LINEAR`. `values` has an example of every tensor."""
    fuser = _Fuser(piece, values, device)
    changes_in_place = any(
        step.op.startswith("aten.") and schema_of(find_op(step.op)).is_mutable for step in piece.steps
    )
    for step in piece.steps:
        if step.op in LINEARS:
            fuser.take_linear(step, with_norm=not changes_in_place)
        elif step.op == _MUL and not changes_in_place:
            fuser.take_gate(step)
        elif step.op == _ADD and not changes_in_place:
            fuser.take_sum(step)
    return replace(piece, steps=tuple(fuser.steps))


class _Fuser:
    """Edits a list of steps. A norm's own steps stay, and Inductor drops them if nothing else reads them."""

    def __init__(self, piece: Piece, values: Mapping[str, Tensor], device: torch.device) -> None:
        self.steps = list(piece.steps)
        self._values, self._device = values, device
        self._makers = {name: step for step in piece.steps for name in writes(step)}
        read = [arg for step in piece.steps for arg in leaves((step.args, tuple(step.kwargs.values())))]
        self._uses = Counter([*piece.outputs, *[arg.name for arg in read if isinstance(arg, Ref)]])

    def take_linear(self, step: Op, with_norm: bool) -> None:
        """Replaces a linear, if it has one row and there is a kernel for its weight."""
        names = ("x", "weight", "format", "bias") if step.op == QUANTIZED_LINEAR else ("x", "weight", "bias")
        given: dict[str, Any] = dict(zip(names, step.args, strict=False)) | step.kwargs
        if step.op != QUANTIZED_LINEAR:
            shape = tuple(self._values[given["weight"].name].shape)
            given["weight"] = (given["weight"],)
        elif "cuda" in find_format(given["format"]).kernels:
            shape = len(self._values[given["weight"][0].name]), int(self._values[given["x"].name].shape[-1])
        else:
            return
        if not writes(step) or len(shape) != 2 or not all(isinstance(size, int) and size for size in shape):
            return
        has_bias = given.get("bias") is not None
        if self._is_row(given["x"], shape[1]) and (not has_bias or self._is_row(given["bias"], shape[0])):
            dtype = self._values[given["x"].name].dtype
            norm = self._norm(given["x"], shape[1], dtype) if with_norm else {}
            self._put(step, given | norm | {"dtype": dtype}, [])

    def take_gate(self, step: Op) -> None:
        """Folds `activation(first half) * second half` into the linear that gave the halves."""
        for opened, second in _either_order(step):
            activation = self._only_use(opened)
            gate = activation and _gate_name(activation)
            if not activation or not gate:
                continue
            low, high = self._only_use(activation.args[0]), self._only_use(second)
            if low is None or high is None or not low.op == high.op == "aten.slice.Tensor":
                continue
            whole: Any = low.args[0]
            linear = self._maker(whole, ROW_LINEAR)
            if not linear or {"gate", "added"} & linear.kwargs.keys() or self._uses[whole.name] != 2:
                continue
            if (self._half(low, whole), self._half(high, whole)) == (0, 1):
                return self._put(step, linear.kwargs | {"gate": gate}, [linear, low, high, activation])

    def take_sum(self, step: Op) -> None:
        """Folds `other + linear` into the linear."""
        for product, other in _either_order(step):
            linear = self._only_use(product)
            if linear is None or linear.op != ROW_LINEAR or "added" in linear.kwargs:
                continue
            made, total = self._values[product.name], self._values[writes(step)[0]]
            is_alike = total.dtype == made.dtype and self._is_row(Ref(writes(step)[0]), made.numel())
            if is_alike and self._is_row(other, made.numel()):
                return self._put(step, linear.kwargs | {"added": other}, [linear])

    def _put(self, step: Op, arguments: Mapping[str, Any], gone: list[Op]) -> None:
        shape = tuple(map(int, self._values[writes(step)[0]].shape))
        fused = Op(ROW_LINEAR, (), step.out, {**arguments, "shape": shape})
        self.steps = [fused if s is step else s for s in self.steps if not any(s is old for old in gone)]
        self._makers[writes(step)[0]] = fused

    def _norm(self, normed: Ref, size: int, dtype: torch.dtype) -> dict[str, Arg]:
        """The arguments for `normed` as `x * rsqrt(mean(x ** 2) + epsilon) * gain`, if it is that."""
        last = self._maker(self._source(normed, dtype), _MUL, "aten.rms_norm.default")
        found: list[tuple[Arg, Arg, Arg]] = []
        if last and last.op != _MUL and len(last.args) == 4 and last.args[1] == (size,):
            found.append((last.args[0], last.args[2], last.args[3]))
        for unit, gain in _either_order(last) if last and last.op == _MUL else ():
            scaled = self._maker(self._source(unit, dtype), _MUL)
            for x, factor in _either_order(scaled) if scaled else ():
                found.append((x, gain, self._epsilon(factor, x)))
        for x, gain, epsilon in found:
            if isinstance(epsilon, float) and self._is_row(x, size) and self._is_row(gain, size):
                return {"x": self._source(x), "gain": self._source(gain), "epsilon": epsilon}
        return {}

    def _epsilon(self, factor: Arg, x: Arg) -> Arg:
        """`epsilon`, if `factor` is `rsqrt(mean(x ** 2) + epsilon)` over all of `x`."""
        root = self._maker(factor, "aten.rsqrt.default")
        total = root and self._maker(root.args[0], _ADD)
        mean = total and self._maker(total.args[0], "aten.mean.dim")
        square = mean and self._maker(mean.args[0], "aten.pow.Tensor_Scalar")
        if not (total and mean and square) or total.kwargs or mean.kwargs or square.args[1] != 2:
            return None
        is_whole = self._is_row(factor, 1) and self._source(square.args[0]) == self._source(x)
        return total.args[1] if is_whole else None

    def _half(self, cut: Op, whole: Ref) -> int | None:
        """0 or 1, if the slice `cut` is that half of `whole`."""
        half, odd = divmod(self._values[whole.name].numel(), 2)
        # Only a slice along the row can leave half of it, and one with a step would skip some.
        is_plain = cut.args[0] == whole and not cut.kwargs and cut.args[4:] in ((), (1,))
        if odd or not is_plain or not self._is_row(Ref(writes(cut)[0]), half):
            return None
        starts: dict[Arg, int] = {0: 0, None: 0, half: 1}
        return starts.get(cut.args[2])

    def _source(self, value: Any, dtype: torch.dtype = torch.float32) -> Any:
        """`value` before any reshapes, and casts to float32 or `dtype`: the kernel works in float32."""
        while step := self._maker(value, *_CASTS, *_RESHAPES):
            made = self._values[value.name]
            is_exact = step.op in _RESHAPES or made.dtype in (torch.float32, dtype)
            if not (is_exact and self._is_row(step.args[0], made.numel())):
                break
            value = step.args[0]
        return value

    def _is_row(self, value: Arg, size: int) -> bool:
        """Whether `value` is `size` floats along its last dimension, on the device, at every size."""
        if not isinstance(value, Ref):
            return False
        tensor = self._values[value.name]
        *others, last = tensor.shape or (1,)
        fits = statically_known_true(last == size) and all(statically_known_true(n == 1) for n in others)
        return fits and tensor.dtype in _FLOATS and tensor.device == self._device

    def _maker(self, value: Arg, *ops: str) -> Op | None:
        step = self._makers.get(value.name) if isinstance(value, Ref) else None
        return step if step and step.op in ops else None

    def _only_use(self, value: Arg) -> Op | None:
        """The step that made `value`, if only one step reads it."""
        return (
            self._makers.get(value.name) if isinstance(value, Ref) and self._uses[value.name] == 1 else None
        )


def _either_order(step: Op) -> list[tuple[Any, Any]]:
    """The two tensors of a plain sum or product, both ways round."""
    is_plain = len(step.args) == 2 and not step.kwargs and all(isinstance(arg, Ref) for arg in step.args)
    return [(step.args[0], step.args[1]), (step.args[1], step.args[0])] if is_plain and writes(step) else []


def _gate_name(step: Op) -> str | None:
    if step.op == "aten.gelu.default" and step.kwargs == {"approximate": "tanh"}:
        return "gelu"
    return "silu" if step.op == "aten.silu.default" else None
