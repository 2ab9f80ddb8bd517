"""Relates the shapes of a call's tensors to the symbols of a graph, and finds sizes that a graph takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from aotc.compiler.check.sizes import example_sizes, meets, trial_sizes
from aotc.compiler.graph import Graph
from aotc.ir.expr import Expr, evaluate, symbols

Shapes: TypeAlias = dict[str, tuple[int, ...]]
Sizes: TypeAlias = dict[str, int]
MOST_FIXED = 4  # sizes of examples that get code of their own
_SEARCHED = 256


def sizes_of(graph: Graph, shapes: Shapes) -> Sizes:
    """The value of each of the graph's symbols, for inputs of these shapes."""
    pairs = [
        pair for name, type in graph.inputs.items() for pair in zip(type.shape, shapes[name], strict=True)
    ]
    return {symbol: size for symbol, size in pairs if isinstance(symbol, str)}


def shapes_at(graph: Graph, sizes: Sizes) -> Shapes:
    """The shapes of the graph's inputs at these sizes."""
    return {name: tuple(evaluate(size, sizes) for size in type.shape) for name, type in graph.inputs.items()}


def covers(graph: Graph, shapes: Shapes, numbers: Mapping[str, float]) -> bool:
    """Whether the graph serves tensors of these shapes, with these numbers."""
    sizes = sizes_of(graph, shapes)
    return shapes_at(graph, sizes) == shapes and meets({**sizes, **numbers}, graph.guards)  # type: ignore[dict-item]


def nearest(wish: Sizes, valid: Sizes, guards: Sequence[Expr], distinct: bool = False) -> Sizes:
    """Starts from sizes that meet `guards`, and brings each symbol in `wish` as near to it as they allow."""
    sizes = dict(valid)
    for name, wished in wish.items():
        # Sizes that an equation ties can move only together, as the rows of a table do with its tokens.
        equations = [symbols(guard) for guard in guards if isinstance(guard, tuple) and guard[0] == "eq"]
        tied = {name, *[n for each in equations if name in each for n in each if sizes[n] == sizes[name]]}
        between = range(wished, sizes[name], 1 if wished < sizes[name] else -1)[:_SEARCHED]
        beyond = range(sizes[name], sizes[name] + _SEARCHED)
        tried = (
            sizes | dict.fromkeys(moved, size)
            for size in (*between, *beyond)
            for moved in ({name}, tied)
            if not distinct or size not in [sizes[other] for other in sizes.keys() - moved]
        )
        own = [guard for guard in guards if tied.intersection(symbols(guard))]
        sizes = next((each for each in tried if meets(each, own)), sizes)
    return sizes


def size_guards(graph: Graph, sizes: Collection[str]) -> list[Expr]:
    """The graph's guards that are about these symbols alone."""
    return [guard for guard in graph.guards if all(name in sizes for name in symbols(guard))]


def fixed_sizes(
    graph: Graph, seen: Sequence[Sizes], traced: Sizes, batch_sizes: Sequence[int], steady: Sizes
) -> tuple[Sizes, ...]:
    """The sizes that get code of their own: the few that were `seen`, and each batch size.

    `steady` has the sizes that were not meant to vary. Code for a batch size has those fixed too.
    """
    fixed = list({tuple(sizes.items()): sizes for sizes in seen}.values())
    if len(fixed) > MOST_FIXED:
        # The next call is likely to be of yet another size. The smallest gains the most from a CUDA graph.
        shared = {name: size for name, size in fixed[0].items() if all(s[name] == size for s in fixed)}
        fixed = [min(fixed, key=lambda sizes: sum(sizes.values())), *filter(None, [shared])]
    first, *others = [type.shape[0] for type in graph.inputs.values() if type.shape] or [1]
    # A trace need not notice that a mask has as many rows as the tokens have.
    rows = [name for name in (first, *others) if name in traced and traced[name] == traced.get(first)]  # type: ignore[arg-type, index]
    listed = [steady | dict.fromkeys(rows, size) for size in batch_sizes if rows or size == first]
    fixed += [sizes for sizes in listed if meets(sizes, size_guards(graph, sizes))]  # type: ignore[arg-type, misc]
    return tuple(sizes for number, sizes in enumerate(fixed) if sizes not in fixed[:number])


def samples(graph: Graph, traced: Sizes, steady: Collection[str]) -> tuple[Sizes, ...]:
    """The `samples` of a graph's pieces. Their code is made for no less than the traced `steady` sizes."""
    guards, names = size_guards(graph, traced), list(traced)
    usual = next(example_sizes(names, {}))
    usual |= {name: max(usual[name], traced[name]) for name in steady}
    trials = [nearest(wish, traced, guards) for wish in trial_sizes(names, (), {})]
    return (nearest(usual, traced, guards, distinct=True), *trials)
