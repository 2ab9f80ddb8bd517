"""Turns what a trace assumed of the numbers among its arguments into guards, which a call must meet."""

from collections.abc import Collection, Mapping
from typing import Any

from aotc.compiler.graph import Graph
from aotc.compiler.symbolic import number_expr
from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Op
from aotc.ops.library import SCALAR

_ASSERT = "aten._assert_scalar.default"


def guard_numbers(graph: Graph, numbers: Collection[str]) -> None:
    """Makes a guard of each assertion in one path that needs only these numbers and the inputs' sizes."""
    known = {*numbers, *symbols(*[size for type in graph.inputs.values() for size in type.shape])}
    worked_out: dict[Any, Expr] = {}
    steps = []
    for step in graph.steps:
        if isinstance(step, Op) and step.op in (SCALAR, _ASSERT):
            expr = _inlined(number_expr(step.args[0]), worked_out)
            used = set(symbols(expr))
            if step.op == SCALAR:
                worked_out[step.out[0]] = expr
            elif used <= known and not used.isdisjoint(numbers):
                guard = _plain(expr)
                graph.guards += () if guard is True or guard in graph.guards else (guard,)
                continue
        steps.append(step)
    # Compiled code learns a size from the shape of a tensor, so it cannot be given a negative one.
    sizes = symbols(*[size for type in graph.types.values() for size in type.shape])
    graph.guards = tuple(dict.fromkeys([*graph.guards, *[("ge", n, 0) for n in numbers if n in sizes]]))
    graph.steps = steps


def _inlined(expr: Expr, worked_out: Mapping[str, Expr]) -> Expr:
    if isinstance(expr, tuple):
        return (expr[0], *[_inlined(part, worked_out) for part in expr[1:]])
    return worked_out.get(expr, expr) if isinstance(expr, str) else expr


def _plain(guard: Any) -> Expr:
    """A guard without the cast to an int by which an export states the range of a bool."""
    cast = guard[1] if isinstance(guard, tuple) and len(guard) == 3 and not symbols(guard[2]) else None
    if not isinstance(cast, tuple) or (cast[0], *cast[2:]) != ("if", 1, 0):
        return guard
    if_true, if_false = (evaluate((guard[0], number, guard[2]), {}) for number in (1, 0))
    return if_true if if_true == if_false else cast[1] if if_true else ("not", cast[1])
