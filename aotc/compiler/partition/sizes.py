"""Tells a piece what each graph that calls it knows of its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.ir.plan import Piece


def with_sizes(piece: Piece, graph: Graph, names: Sequence[str]) -> Piece:
    """`piece`, with the sizes that `graph` needs code for. `names` are its symbols in the graph."""
    own = {name: f"s{index}" for index, name in enumerate(names)}

    def renamed(sizes: Mapping[str, int]) -> dict[str, int]:
        return {own[name]: sizes[name] for name in names if name in sizes}

    fixed = list(piece.fixed)
    for sizes in map(renamed, graph.fixed or ()):
        if sizes and sizes not in fixed:
            fixed.append(sizes)
    batch = {*piece.batch, *[own[name] for name in graph.batch if name in own]}
    samples = piece.samples or (tuple(map(renamed, graph.samples)) if names else ())
    return replace(piece, batch=tuple(sorted(batch)), fixed=tuple(fixed), samples=samples)
