"""Chooses a piece's symbols, and tells it what each graph that calls it knows of their values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.ir.expr import Expr, evaluate, substitute, symbols
from aotc.ir.plan import Piece


def own_sizes(graph: Graph, dims: Sequence[Expr], scalars: Sequence[Expr]) -> list[Expr]:
    """What the symbols of a piece stand for, given its inputs' sizes and the scalars that it uses.

    That is the graph's own symbols, but for one that the piece sees only through a single quotient, such as
    an image's height after a stride. Inductor takes several times as long over a quotient as over a symbol.
    """
    found: dict[str, set[Expr]] = defaultdict(set)
    for part in (part for expr in (*dims, *scalars) for part in _parts(expr)):
        found[symbols(part)[0]].add(part)
    sizes: list[Expr] = []
    for name, (part, *others) in found.items():
        keeps_name = others or part == name or graph.checked or name in graph.batch
        known = () if keeps_name else (*dims, *[size for type in graph.types.values() for size in type.shape])
        sizes.append(next((size for size in known if _split(size)[1] == part), name))
    return sizes


def in_own_symbols(expr: Expr, sizes: Sequence[Expr]) -> Expr:
    """`expr`, for a piece whose symbols stand for `sizes`."""

    def renamed(part: Expr) -> Expr:
        for index, size in enumerate(sizes):
            offset, quotient = _split(size)
            if part in (size, quotient):
                return f"s{index}" if part == size else ("sub", f"s{index}", offset)
        return (part[0], *map(renamed, part[1:])) if isinstance(part, tuple) else part

    return substitute(renamed(expr), {})


def with_sizes(piece: Piece, graph: Graph, sizes: Sequence[Expr]) -> Piece:
    """`piece`, with the values that `graph` needs code for. `sizes` are what its symbols stand for."""
    own = {f"s{index}": size for index, size in enumerate(sizes)}

    def renamed(values: Mapping[str, int]) -> dict[str, int]:
        return {name: evaluate(size, values) for name, size in own.items() if symbols(size)[0] in values}

    fixed = list(piece.fixed)
    for values in map(renamed, graph.fixed or ()):
        if values and values not in fixed:
            fixed.append(values)
    batch = {*piece.batch, *[name for name, size in own.items() if size in graph.batch]}
    samples = piece.samples or (tuple(map(renamed, graph.samples)) if sizes else ())
    return replace(piece, batch=tuple(sorted(batch)), fixed=tuple(fixed), samples=samples)


def _parts(expr: Expr) -> Iterator[Expr]:
    """The outermost quotients of one symbol in `expr`, and the symbols outside them."""
    if isinstance(expr, str) or (
        isinstance(expr, tuple) and expr[0] == "floordiv" and len(symbols(expr)) == 1
    ):
        yield expr
    elif isinstance(expr, tuple):
        for part in expr[1:]:
            yield from _parts(part)


def _split(size: Expr) -> tuple[int, Expr]:
    """A constant and the rest, whose sum is `size`."""
    if isinstance(size, tuple) and size[0] == "add" and isinstance(size[1], int):
        return size[1], size[2]
    return 0, size
