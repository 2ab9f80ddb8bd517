"""Runs the steps of a piece one by one, on real tensors or on fake ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from aotc.ir.expr import FUNCTIONS, evaluate
from aotc.ir.plan import Const, Op, Piece, Ref, Sym, map_leaves, tensors_read
from aotc.ops.dispatch import constant

Operators: TypeAlias = Callable[[Op], Callable[..., Any]]


def run_steps(
    piece: Piece,
    sizes: Mapping[str, int],
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    operators: Operators,
    functions: Mapping[str, Callable[..., Any]] = FUNCTIONS,
    on_result: Callable[[str, torch.Tensor], None] = lambda name, tensor: None,
) -> list[torch.Tensor]:
    """The results of `piece` for `tensors`. `operators` gives what to call for each step.

    `on_result` is shown every tensor that a step makes. Each is let go after its last use.
    """
    values = dict(zip(piece.inputs, tensors, strict=True))
    scalars: dict[str, Any] = dict(sizes)
    for tensor, kind in zip(tensors, piece.inputs.values(), strict=True):
        for actual, size in zip(tensor.shape, kind.shape, strict=True):
            if isinstance(size, str):
                scalars.setdefault(size, actual)
    last_reader = {name: step for step in piece.steps for name in tensors_read(step)}

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return values[leaf.name]
        if isinstance(leaf, Sym):
            return evaluate(leaf.expr, scalars, functions)
        return constant(leaf, device) if isinstance(leaf, Const) else leaf

    for step in piece.steps:
        kwargs = {name: map_leaves(value, resolve) for name, value in step.kwargs.items()}
        result = operators(step)(*map_leaves(step.args, resolve), **kwargs)
        for name, tensor in zip(step.out, result if step.unpack else [result], strict=False):
            if name is not None:
                values[name] = tensor
                on_result(name, tensor)
        for name in tensors_read(step):
            if last_reader[name] is step and name not in piece.outputs:
                del values[name]
    return [values[name] for name in piece.outputs]
