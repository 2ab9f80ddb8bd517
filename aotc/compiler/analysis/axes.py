"""Follows one dimension of an op's result back to its operands.

Tensor parallelism asks this to learn whether ranks can each compute a part of a dimension, and the check of a
decoder asks it to learn whether tokens affect each other. An op that is not known here gives no answer.
"""

import math
from typing import Any

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_pointwise, named_arguments
from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Op, Ref, leaves, tensors_read

# These work along the dimensions in their `dim` argument, and treat every other index on its own.
_ALONG = {
    "slice", "narrow", "cat", "concat", "softmax", "_softmax", "log_softmax", "cumsum", "flip", "roll",
    "sort", "argsort", "topk", "gather", "scatter", "scatter_add", "glu", "repeat_interleave", "mean", "sum",
    "amax", "amin", "max", "min", "argmax", "var", "std", "linalg_vector_norm", "logsumexp", "any", "all",
    "select", "unbind", "slice_scatter", "split", "split_with_sizes", "chunk", "tensor_split", "prod",
    "cumprod", "argmin", "concatenate",
}  # fmt: skip
# A size that no model has, to stand for each symbol where shapes are compared.
_UNLIKELY = 1_000_003


def operand_dims(graph: Graph, op: Op, out: str, dim: int) -> dict[str, int] | None:
    """For each operand that varies along `dim` of the result `out`, the dimension in which it does.

    A part of `dim` then depends only on the same part of those dimensions. `None` if that is not so.
    """
    name, shape, operands = base_name(op), graph.shape(out), tensors_read(op)
    if is_pointwise(op) or name == "expand":
        return _broadcast(graph, operands, len(shape) - dim)
    if op.op.startswith("aotc.") or not operands:
        return None
    given, first = named_arguments(op), operands[0]
    if name == "reshape":
        return _through_reshape(graph, first, shape, dim)
    if name == "transpose":
        one, other = given["dim0"] % len(shape), given["dim1"] % len(shape)
        return {first: {one: other, other: one}.get(dim, dim)}
    if name == "t":
        return {first: len(shape) - 1 - dim}
    if name == "permute":
        return {first: given["dims"][dim] % len(shape)}
    if name == "repeat":
        return _broadcast(graph, operands, len(shape) - dim) if given["repeats"][dim] == 1 else None
    if name in ("view_as_complex", "view_as_real"):
        return {first: dim} if dim < max(len(shape), len(graph.shape(first))) - 1 else None
    if name == "select_scatter":
        along = given["dim"] % len(shape)
        return None if dim == along else {first: dim, given["src"].name: dim - (dim > along)}
    if name in ("pad", "constant_pad_nd"):
        return {first: dim} if dim < len(shape) - len(given["pad"]) // 2 else None
    if name in ("layer_norm", "rms_norm"):
        return {first: dim} if dim < len(shape) - len(given["normalized_shape"]) else None
    if name == "embedding" and dim == len(shape) - 1:
        return {first: 1}
    if name == "slice" and given["dim"] % len(shape) == dim:
        return {first: dim} if _takes_one_of_each(given, graph.shape(first)[dim], shape[dim]) else None
    if name in ("linear", "addmm", "embedding", "one_hot"):
        rows = given[{"linear": "input", "addmm": "mat1", "embedding": "indices", "one_hot": "self"}[name]]
        return {rows.name: dim} if dim < len(shape) - 1 else None
    if name in ("matmul", "bmm", "mm"):
        return _through_matmul(graph, op, len(shape) - dim)
    if name == "index":
        return _through_index(graph, given, dim)
    if name == "stack":
        new = given["dim"] % len(shape)
        return None if dim == new else dict.fromkeys(operands, dim - (dim > new))
    return _along(graph, operands, given, len(shape), dim) if name in _ALONG else None


def example_shape(shape: tuple[Expr, ...]) -> tuple[int, ...]:
    """`shape` in numbers, so that sizes which are written in two ways compare equal."""
    return tuple(evaluate(size, dict.fromkeys(symbols(size), _UNLIKELY)) for size in shape)


def _takes_one_of_each(given: dict[str, Any], before: Expr, after: Expr) -> bool:
    """Whether a slice takes one element of every `step`, as `[1::2]` does."""
    return isinstance(after, int) and given["step"] != 1 and before == after * given["step"]


def _broadcast(graph: Graph, operands: list[str], from_end: int) -> dict[str, int]:
    shapes = {name: graph.shape(name) for name in operands}
    return {n: len(s) - from_end for n, s in shapes.items() if len(s) >= from_end and s[-from_end] != 1}


def _through_reshape(graph: Graph, source: str, shape: tuple[Expr, ...], dim: int) -> dict[str, int] | None:
    before, after = example_shape(graph.shape(source)), example_shape(shape)
    for index, size in enumerate(before):
        if size != 1 and math.prod(before[:index]) == math.prod(after[:dim]):
            return {source: index}
    return None


def _through_matmul(graph: Graph, op: Op, from_end: int) -> dict[str, int] | None:
    left, right = [leaf.name for leaf in leaves(op.args) if isinstance(leaf, Ref)]
    if left == right or min(len(graph.shape(left)), len(graph.shape(right))) < 2:
        return None
    return _broadcast(graph, {1: [right], 2: [left]}.get(from_end, [left, right]), from_end)


def _through_index(graph: Graph, given: dict[str, Any], dim: int) -> dict[str, int] | None:
    *skipped, index = given["indices"]
    if any(skipped) or graph.types[index.name].dtype == "bool":
        return None
    start, count = len(skipped), len(graph.shape(index))
    if start <= dim < start + count:
        return {index.name: dim - start}
    return {given["self"].name: dim if dim < start else dim - count + 1}


def _along(
    graph: Graph, operands: list[str], given: dict[str, Any], rank: int, dim: int
) -> dict[str, int] | None:
    before = len(graph.shape(operands[0]))
    along = given.get("dim", given.get("dims"))
    if along is None or along in ((), []) or any(len(graph.shape(name)) != before for name in operands):
        return None
    used = {d % before for d in ([along] if isinstance(along, int) else along)}
    source = dim if rank == before else [d for d in range(before) if d not in used][dim]
    return None if source in used else dict.fromkeys(operands, source)
