"""Says in words what a call must have in common with the examples."""

from collections.abc import Sequence

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.numbers import free_numbers, number_paths
from aotc.compiler.trace.ones import is_unified
from aotc.ir.expr import Expr, render, substitute, symbols

_MOST_CONDITIONS = 4
_LONGEST = 64  # A longer condition is on a product of sizes, and tells a reader nothing.


def pins_of(calls: Sequence[Example], graphs: Sequence[Graph]) -> str:
    """The dimensions and numbers that every graph of these calls pins, and the conditions of them all."""
    first, pins = calls[0], []
    for name in first.tensors:
        shapes = [graph.shape(name) for graph in graphs if name in graph.inputs]
        sizes = [_either(each) for each in zip(*shapes, strict=True)]
        if any(size != "any" for size in sizes):
            pins.append(f"{first.paths[name]} is [{', '.join(sizes)}]")
    for path in number_paths(first):
        pins.append(f"{path} is {_either([free_numbers(call, [path]).numbers['a0'] for call in calls])}")
    shared = [[_worded(guard, graph, first) for guard in _assumed(graph, first)] for graph in graphs]
    conditions = [each for each in shared[0] if all(each in other for other in shared)]
    return "; ".join(pins + [each for each in conditions if len(each) <= _LONGEST][:_MOST_CONDITIONS])


def _either(values: Sequence[Expr]) -> str:
    if symbols(*values):
        return "any"
    return " or ".join(map(str, dict.fromkeys(values)))


def _assumed(graph: Graph, call: Example) -> list[Expr]:
    """The guards that come from the code's own branches, on numbers first."""
    on_numbers = [guard for guard in graph.guards if call.numbers.keys() & symbols(guard)]
    return on_numbers + [condition for condition in graph.conditions if not is_unified(condition)]


def _worded(guard: Expr, graph: Graph, call: Example) -> str:
    names = {
        size: f"{call.paths[name]}.shape[{dim}]"
        for name, type in reversed(graph.inputs.items())
        for dim, size in enumerate(type.shape)
        if isinstance(size, str)
    }
    return render(substitute(guard, names | {name: call.paths[name] for name in call.numbers}))
