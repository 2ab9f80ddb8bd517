"""Traces a call again with one tensor for two, or in another layout, if its code can tell the difference."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.errors import TraceError

Explore: TypeAlias = Callable[[list[Example]], list[Graph]]
MAX_REPEAT_PATTERNS = 5  # every way in which three tensors can be the same or not


def trace_each_way(calls: list[Example], explore: Explore) -> None:
    """Explores calls of one form with distinct tensors, then with one for each two that the code compared."""
    waiting, tried = [dict[str, str]()], list[dict[str, str]]()
    failures: list[TraceError] = []
    while waiting and len(tried) < MAX_REPEAT_PATTERNS:
        tried.append(same := waiting.pop(0))
        try:
            graphs = _in_each_layout([call.merged(same) for call in calls], explore)
        except TraceError as error:
            if not same and not error.is_model_error:
                raise
            # The code may insist on what its examples do, as with `assert query is key`.
            failures.append(error)
            others = [call.repeats for call in calls]
        else:
            pairs = {(a.tensor, a.other) for g in graphs for a in g.assumptions if a.kind == "distinct"}
            others = [_with_pair(same, *pair) for pair in sorted(pairs) if _may_be_one(calls[0], *pair)]
        for other in others:
            if other not in tried + waiting:
                waiting.append(other)
        # What an example does comes first, in case the limit is reached.
        waiting.sort(key=lambda each: not any(each.items() <= call.repeats.items() for call in calls))
    if len(failures) == len(tried):
        raise failures[0]


def _in_each_layout(calls: list[Example], explore: Explore) -> list[Graph]:
    """Explores contiguous calls, then the examples' own layouts of the tensors whose layout mattered."""
    graphs = explore([replace(call, orders={}) for call in calls])
    matters = {each.tensor for graph in graphs for each in graph.assumptions if each.kind == "layout"}
    groups: dict[str, list[Example]] = {}
    for call in calls:
        if orders := {name: order for name, order in call.orders.items() if name in matters}:
            groups.setdefault(repr(orders), []).append(replace(call, orders=orders))
    return graphs + [graph for group in groups.values() for graph in explore(group)]


def _may_be_one(call: Example, *names: str) -> bool:
    return len({(t.dtype, t.dim(), t.device) for t in map(call.tensors.__getitem__, names)}) == 1


def _with_pair(same: dict[str, str], one: str, other: str) -> dict[str, str]:
    """`same`, with two more tensors made one."""
    first, second = sorted((one, other), key=lambda name: int(name[1:]))
    merged = {name: first if kept == second else kept for name, kept in same.items()} | {second: first}
    return dict(sorted(merged.items()))
