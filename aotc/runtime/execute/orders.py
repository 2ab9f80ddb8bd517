"""Finds the weights that compiled code reads in another order than their own, as it does large filters."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from aotc.ir.plan import Call, Op, Program, tensors_read, walk, writes

_PERMUTE = "aten.permute.default"


def weight_orders(program: Program) -> dict[str, tuple[int, ...]]:
    """The order in memory that saves each such weight a copy on every call, where nothing else can tell."""
    found: dict[str, set[object]] = defaultdict(set)
    for variant in program.variants:
        steps = list(walk(variant.steps))
        seen = {name for step in steps if not isinstance(step, Call) for name in tensors_read(step)}
        for step in steps:
            is_carried = isinstance(step, Op) and step.op == _PERMUTE and seen.isdisjoint(writes(step))
            for name in program.weights.keys() & tensors_read(step):
                found[name].add(step.args[1] if isinstance(step, Op) and is_carried else None)
        for assumption in variant.assumptions:
            found[assumption.tensor].add(None)
    return {
        name: order for name, (order, *others) in found.items() if isinstance(order, tuple) and not others
    }


def is_in_order(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether `tensor` has no gaps, and its dimensions lie in memory in this order."""
    return tensor.permute(*order).is_contiguous()


def in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A copy of `tensor` whose dimensions lie in memory in this order."""
    return torch.empty_permuted(tensor.shape, [*order], dtype=tensor.dtype, device=tensor.device).copy_(
        tensor
    )
