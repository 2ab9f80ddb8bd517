"""Lets a graph serve size 1, which Dynamo takes for granted that no dynamic size is.

The same steps are right there if the code's own questions get the same answers, and each operator gives the
shapes that were traced. Where that fails, as for a `squeeze()`, size 1 needs a trace of its own.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from aotc.compiler.check.sizes import meets
from aotc.compiler.graph import Graph
from aotc.compiler.operators import is_ours
from aotc.compiler.trace.compat.size_questions import result_shapes
from aotc.compiler.trace.dynamo import quietly
from aotc.compiler.trace.sizes import Sizes, nearest, size_guards
from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Arg, Const, Op, Ref, Sym, map_args, map_leaves, symbols_read, tensors_read, writes
from aotc.ops.dispatch import constant, find_dtype, find_op

_MOST_SYMBOLS = 6  # in one op, since every choice of them is tried
_FROM_DATA = 2  # stands for any number that is no size of an input


def admit_ones(graph: Graph, traced: Sizes) -> None:
    """Loosens the guards of a graph that was traced at these sizes, so far as it is right at size 1."""
    names = [name for name in traced if ("ge", name, 2) in graph.guards]
    # Whether a reshape gives a view, or a tensor is contiguous, is another matter at size 1.
    if not names or graph.follows_layout or any(each.kind == "layout" for each in graph.assumptions):
        return
    bounds = [("ge", name, 2) for name in names]
    conditions = [each for each in graph.conditions if not is_unified(each)]
    graph.guards = tuple(dict.fromkeys([*conditions, *[g for g in graph.guards if g not in bounds]]))
    with quietly():
        refused = _refused(graph, traced, names)
    least = [("ge", name, 2 if (name,) in refused else 1) for name in names]
    either = [[("ge", name, 2) for name in ones] for ones in refused if len(ones) > 1]
    joined = [functools.reduce(lambda left, right: ("or", left, right), each) for each in either]  # type: ignore[arg-type, return-value]
    graph.guards = tuple(dict.fromkeys([*least, *joined, *graph.guards]))


def is_unified(condition: Expr) -> bool:
    """Whether a condition says that the code found two sizes equal, which are one symbol since."""
    return isinstance(condition, tuple) and condition[0] == "eq" and condition[1] == condition[2]


def _refused(graph: Graph, traced: Sizes, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each least choice of symbols that may not be 1 together."""
    guards = size_guards(graph, traced)

    @functools.cache
    def points(ones: tuple[str, ...]) -> list[Sizes]:
        """The other sizes as traced, and as small as may be, where a slice is the likeliest to fall short."""
        usual = traced | dict.fromkeys(ones, 1)
        if not meets(usual, guards):
            return []
        return [usual, nearest({name: 2 for name in traced if name not in ones}, usual, guards)]

    refused: list[tuple[str, ...]] = []
    for op in _distinct_ops(graph):
        shapes = [size for name in (*tensors_read(op), *writes(op)) for size in _shape(graph, name)]
        used = {*symbols(*shapes), *symbols_read(op)}
        own, checked = [name for name in names if name in used], set[tuple[int, ...]]()
        for ones in _choices(own):
            if any(set(each) <= set(ones) for each in refused):
                continue
            fresh = {tuple(p[name] for name in p if name in used): p for p in points(ones)}
            holds = all(_holds(graph, op, sizes) for key, sizes in fresh.items() if key not in checked)
            if not fresh or not holds or len(own) > _MOST_SYMBOLS:
                refused.append(ones)
            checked.update(fresh)
    return [ones for ones in refused if not any(set(each) < set(ones) for each in refused)]


def _choices(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    most = len(names) if len(names) <= _MOST_SYMBOLS else 1
    return (ones for count in range(1, most + 1) for ones in itertools.combinations(names, count))


def _shape(graph: Graph, name: str) -> tuple[Expr, ...]:
    return graph.shape(name) if name in graph.types else ()


def _distinct_ops(graph: Graph) -> list[Op]:
    """The ops that give tensors, less those that repeat another on operands of the same types."""
    found: dict[str, Op] = {}
    for op in graph.ops():
        results = [graph.types[name] for name in writes(op) if name in graph.types]
        # A callback is told its results' shapes, and its many operands would look like a reason to refuse.
        if results and not is_ours(op):
            typed = map_args(op, lambda arg: graph.types[arg.name] if isinstance(arg, Ref) else arg)
            found.setdefault(repr((op.op, typed.args, typed.kwargs, results)), op)
    return list(found.values())


def _holds(graph: Graph, op: Op, sizes: Sizes) -> bool:
    """Whether `op` runs at these sizes, and its results have the shapes that the graph says."""
    values, cpu = defaultdict(lambda: _FROM_DATA, sizes), torch.device("cpu")

    def shape(name: str) -> list[int]:
        return [evaluate(size, values) for size in graph.shape(name)]

    def blank(arg: Arg) -> Any:
        if isinstance(arg, Ref):
            return torch.empty(shape(arg.name), dtype=find_dtype(graph.types[arg.name].dtype), device=cpu)
        if isinstance(arg, Sym):
            return evaluate(arg.expr, values)
        return constant(arg, cpu) if isinstance(arg, Const) else arg

    def arguments() -> tuple[Any, Any]:
        return map_leaves(op.args, blank), {name: map_leaves(arg, blank) for name, arg in op.kwargs.items()}

    try:
        results = result_shapes(find_op(op.op), arguments)
        return all(
            size is None or size == expected
            for name, result in zip(op.out, results, strict=True)
            if name in graph.types
            for size, expected in zip(result or (), shape(name), strict=True)
        )
    except Exception:  # An operator may raise anything at sizes that it does not take.
        return False
