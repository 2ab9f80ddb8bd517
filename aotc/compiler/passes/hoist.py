"""Splits a graph into the work that is done once and the work that depends on an input that changes."""

from aotc.compiler.graph import Graph
from aotc.compiler.operators import mutated
from aotc.errors import BuildError
from aotc.ir.expr import symbols
from aotc.ir.plan import Op, Ref, Return, reads, tensors_read, writes


def hoist(graph: Graph, changing: str) -> tuple[Graph, Graph]:
    """Two graphs that together do the work of `graph`, which returns a tuple.

    The first takes every input but `changing`. It returns the results that do not depend on that, and a tuple
    of the tensors that the second needs. The second takes `changing` and those, and returns the rest.
    """
    if any(mutated(op) for op in graph.ops()):
        raise BuildError("its forward changes a tensor in place")
    steady = {name: type for name, type in graph.inputs.items() if name != changing}
    steady_sizes = symbols(*[size for type in steady.values() for size in type.shape])
    late = {changing, *symbols(*graph.shape(changing))} - set(steady_sizes)
    early = set(steady)
    for op in graph.ops():
        if late.intersection(reads(op)):
            late.update(writes(op))
        elif early.intersection(reads(op)):
            early.update(writes(op))
    *ops, end = graph.steps
    assert isinstance(end, Return) and isinstance(end.value, tuple)

    # Work on weights and sizes alone belongs to neither, and is kept by whichever needs it.
    each = graph.copy()
    each.steps = [op for op in ops if early.isdisjoint(writes(op))]
    each.steps.append(Return(tuple(ref for ref in end.value if ref.name in late)))
    each.prune()
    kept = list(dict.fromkeys(name for op in each.steps for name in tensors_read(op) if name in early))
    each.bases = {name: base for name, base in each.bases.items() if name not in kept}
    _take(each, [changing, *kept])

    once = graph.copy()
    once.steps = [op for op in ops if isinstance(op, Op) and late.isdisjoint(writes(op))]
    results = [ref for ref in end.value if ref.name not in late]
    once.steps.append(Return((*results, tuple(Ref(name) for name in kept))))
    once.prune()
    _take(once, list(steady))
    return once, each


def _take(graph: Graph, names: list[str]) -> None:
    graph.arguments = {name: Ref(name) for name in names}
    graph.inputs = {name: graph.types[name] for name in names}
    known = {size for type in graph.inputs.values() for size in type.shape if isinstance(size, str)}
    graph.guards = tuple(guard for guard in graph.guards if known.issuperset(symbols(guard)))
