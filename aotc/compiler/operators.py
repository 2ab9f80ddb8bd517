"""What the passes need to know about an operator, read from its schema and tags."""

import functools
from typing import Any

import torch

from aotc.compat.private_torch import schema_of
from aotc.ir.plan import Op, Ref, leaves
from aotc.ops.dispatch import find_op
from aotc.ops.library import CALLBACK

# Elementwise, though torch does not tag them so in every release.
_POINTWISE = {
    "to", "_to_copy", "type_as", "contiguous", "clone", "alias", "detach", "gelu", "silu", "relu", "relu6",
    "mish", "softplus", "leaky_relu", "elu", "hardswish", "hardsigmoid", "hardtanh", "where", "masked_fill",
    "square", "rsub", "expm1", "log_sigmoid", "floor_divide", "__and__", "__or__", "zeros_like", "ones_like",
    "full_like", "empty_like", "fill", "zero", "copy", "polar", "complex", "multiply", "divide", "subtract",
}  # fmt: skip
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}


def base_name(op: Op) -> str:
    """`add` for `aten.add.Tensor`. An operator from elsewhere keeps its namespace."""
    return op.op.rpartition(".")[0].removeprefix("aten.")


def is_ours(op: Op) -> bool:
    """Whether the runtime, and not torch, implements this op."""
    return op.op.startswith("aotc.")


def named_arguments(op: Op) -> dict[str, Any]:
    """Every argument of `op` by its name in the schema, defaults included."""
    parameters = _schema(op.op).arguments
    named = {p.name: p.default_value for p in parameters if p.has_default_value()}
    return named | dict(zip((p.name for p in parameters), op.args, strict=False)) | op.kwargs


def mutated(op: Op) -> list[str]:
    """The tensors that `op` writes to."""
    if is_ours(op) or not _schema(op.op).is_mutable:
        return []
    given = named_arguments(op)
    written = [p.name for p in _schema(op.op).arguments if p.alias_info and p.alias_info.is_write]
    return [leaf.name for name in written for leaf in leaves(given[name]) if isinstance(leaf, Ref)]


def functional_twin(op: Op) -> str | None:
    """The operator that returns what `op` writes to its first argument, though maybe in another dtype."""
    name = base_name(op)
    if not name.endswith("_") or torch.Tag.inplace_view in find_op(op.op).tags:
        return None
    plain = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
    overloads = getattr(torch.ops.aten, plain).overloads() if hasattr(torch.ops.aten, plain) else []
    # Names do not pair overloads: `pow_.Scalar` raises a tensor to a power, and `pow.Scalar` a number.
    twins = [f"aten.{plain}.{overload}" for overload in overloads]
    return next((twin for twin in twins if _parameters(twin) == _parameters(op.op)), None)


def is_idle_dropout(op: Op) -> bool:
    """Whether `op` is a dropout that returns its input."""
    if base_name(op).rstrip("_") not in _DROPOUTS:
        return False
    given = named_arguments(op)
    return not given["train"] or given["p"] == 0


def is_random(op: Op) -> bool:
    """Whether `op` draws from torch's random generator."""
    if is_ours(op) or torch.Tag.nondeterministic_seeded not in find_op(op.op).tags or is_idle_dropout(op):
        return False
    given = named_arguments(op)
    return all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def has_effect(op: Op) -> bool:
    """Whether `op` must run even if nothing reads its result."""
    return not op.out or op.op == CALLBACK or bool(mutated(op)) or is_random(op)


def is_pointwise(op: Op) -> bool:
    """Whether each element of the result depends only on the same element of each input."""
    return not is_ours(op) and (base_name(op) in _POINTWISE or torch.Tag.pointwise in find_op(op.op).tags)


@functools.cache
def _parameters(name: str) -> list[tuple[str, str]]:
    """The type of each parameter, with the name of one that is passed by name."""
    return [(str(p.type), p.name if p.kwarg_only else "") for p in _schema(name).arguments]


@functools.cache
def _schema(name: str) -> torch.FunctionSchema:
    return schema_of(find_op(name))
