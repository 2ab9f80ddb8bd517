"""Traces each outcome of the branches on data, and merges the traces into one graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from aotc.compat.patches import patched
from aotc.compiler.graph import Graph
from aotc.compiler.symbolic import number_expr
from aotc.compiler.trace.compat.jumps import TAKE_SIDES, Sides
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.ir.plan import Arg, Branch, Op, Step
from aotc.ops.library import BRANCH, define

T = TypeVar("T")
MAX_PATHS = 16


def each_path(trace: Callable[[], T], numbers: Sequence[torch.Tensor]) -> list[T]:
    """The result of `trace` for every way through the branches on data. `numbers` are as in `Sides`."""
    define("branch(SymBool condition, bool taken) -> ()", lambda condition, taken: None)
    torch.fx.node.has_side_effect(torch.ops.aotc.branch.default)
    waiting: list[list[bool]] = [[]]
    results = []
    while waiting:
        sides = Sides(waiting.pop(), MAX_PATHS, numbers)
        try:
            with patched(TAKE_SIDES, sides):
                results.append(trace())
        except TraceError:
            if len(sides.taken) < MAX_PATHS:
                raise
        outcomes = list(sides.taken.values())
        waiting += [[*outcomes[:index], False] for index in range(len(sides.given), len(outcomes))]
        if len(results) + len(waiting) > MAX_PATHS or len(outcomes) >= MAX_PATHS:
            raise Refusal(f"its branches on data make more than {MAX_PATHS} paths")
    return results


def merge_paths(graphs: Sequence[Graph]) -> Graph:
    """One graph that branches where these, which agree up to each marker, go different ways."""
    merged = graphs[0].copy()
    for graph in graphs[1:]:
        for table in ("types", "weights", "bases", "constants", "orders"):
            getattr(merged, table).update(getattr(graph, table))
    guards = tuple(dict.fromkeys(guard for graph in graphs for guard in graph.guards))
    conditions = tuple(dict.fromkeys(condition for graph in graphs for condition in graph.conditions))
    steps = list(_tree([graph.steps for graph in graphs]))
    return replace(merged, steps=steps, guards=guards, conditions=conditions)


def _tree(paths: list[list[Step]]) -> tuple[Step, ...]:
    marks = [
        next((i for i, s in enumerate(path) if isinstance(s, Op) and s.op == BRANCH), None) for path in paths
    ]
    if marks == [None]:
        return tuple(paths[0])
    if None in marks:
        raise TraceError("its branches on data differ from one trace to the next")
    heads = [path[:mark] for path, mark in zip(paths, marks, strict=True)]
    # What one side assumes of a value is asserted where the value is read. It belongs on that side alone.
    shared = [s for s in heads[0] if not _is_assertion(s) or all(s in head for head in heads)]
    sides: dict[Arg, list[list[Step]]] = {True: [], False: []}
    for path, head in zip(paths, heads, strict=True):
        local = [step for step in head if _is_assertion(step) and step not in shared]
        if [s for s in head if not _is_assertion(s)] != [s for s in shared if not _is_assertion(s)]:
            raise TraceError("the two sides of a branch on data assume different things of what precedes it")
        marker = path[len(head)]
        assert isinstance(marker, Op)
        sides[marker.args[1]].append([*local, *path[len(head) + 1 :]])
        condition = number_expr(marker.args[0])
    return (*shared, Branch(condition, _tree(sides[True]), _tree(sides[False])))


def _is_assertion(step: Step) -> bool:
    return isinstance(step, Op) and step.op == "aten._assert_scalar.default"
