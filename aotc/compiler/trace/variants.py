"""Traces a callable at as many sizes as it takes for its variants to cover every size."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example, check_keyword_order, trace_call
from aotc.compiler.trace.compat.residue import without_residue
from aotc.compiler.trace.dynamo import Export
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.ways import trace_each_way
from aotc.ir.expr import Expr, evaluate

Shapes: TypeAlias = dict[str, tuple[int, ...]]
MAX_VARIANTS = 16
_LARGEST_PROBE = 1 << 28  # elements; a blank tensor of this size is never touched


@dataclass
class Variants:
    """The graphs of a callable, and what Dynamo saw making them. `gaps` say why some sizes have none."""

    graphs: list[Graph] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    gaps: set[str] = field(default_factory=set)


def trace_variants(
    root: object, examples: Sequence[Example], device: torch.device, batch_sizes: Sequence[int]
) -> Variants:
    """Traces each example, then size 1 and the other side of each size condition that a trace turns up."""
    result, forms = Variants(), dict[str, list[Example]]()
    for example in examples:
        forms.setdefault(example.form, []).append(example)

    def explore(calls: list[Example]) -> list[Graph]:
        return _Explorer(root, calls, device, batch_sizes, result).run()

    with without_residue(root):
        for calls in forms.values():
            trace_each_way(_with_varying_dims(calls), explore)
    return result


def _with_varying_dims(calls: list[Example]) -> list[Example]:
    dynamic = {}
    for name in calls[0].tensors:
        sizes = zip(*[call.tensors[name].shape for call in calls], strict=True)
        varying = {dim for dim, seen in enumerate(sizes) if len(set(seen)) > 1}
        dynamic[name] = frozenset(varying.union(*[call.dynamic[name] for call in calls]))
    return [replace(call, dynamic=dynamic) for call in calls]


class _Explorer:
    """Covers the sizes of calls that have one form."""

    def __init__(
        self,
        root: object,
        calls: list[Example],
        device: torch.device,
        batch_sizes: Sequence[int],
        result: Variants,
    ) -> None:
        self._root, self._calls, self._device, self._batch_sizes = root, calls, device, batch_sizes
        self._result, self._dynamic = result, calls[0].dynamic
        self._graphs: list[Graph] = []
        self._fresh: deque[tuple[Graph, Shapes]] = deque()
        self._failed: list[Shapes] = []

    def run(self) -> list[Graph]:
        given = [{name: tuple(t.shape) for name, t in call.tensors.items()} for call in self._calls]
        for shapes in given:
            if not self._covering(shapes):
                self._trace(shapes)
        check_keyword_order(self._root, self._calls[0], self._graphs[0], self._device)
        for shapes in given:
            self._free(shapes)
        ones: deque[Shapes] = deque()
        while self._fresh or ones:
            if not self._fresh:
                # Dynamo treats 1 apart. These come last, so they are what the limit leaves out.
                shapes = ones.popleft()
                if len(self._graphs) < MAX_VARIANTS:
                    self._probe(shapes)
                elif not self._covering(shapes):
                    self._result.gaps.add(f"its dimensions can be 1 in more than {MAX_VARIANTS} ways")
                continue
            for shapes, is_one in self._neighbours(*self._fresh.popleft()):
                if is_one:
                    ones.append(shapes)
                elif self._probe(shapes) and len(self._graphs) > MAX_VARIANTS + len(given):
                    raise TraceError(f"its branches on sizes make more than {MAX_VARIANTS} paths")
        self._result.graphs += self._graphs
        return self._graphs

    def _free(self, shapes: Shapes) -> None:
        """Tries another size wherever the trace fixed a dimension that was meant to be dynamic."""
        graph = self._covering(shapes)
        assert graph is not None
        fixed = [
            (n, d) for n in shapes for d in sorted(self._dynamic[n]) if isinstance(graph.shape(n)[d], int)
        ]
        for size in sorted({shapes[name][dim] for name, dim in fixed}):
            group = [(name, dim) for name, dim in fixed if shapes[name][dim] == size]
            # Equal sizes need not be related, so fewer of them are tried if all together do not trace.
            subsets = [group, [place for place in group if place[1] == 0], *[[place] for place in group]]
            for places in filter(None, subsets):
                if self._grows(shapes, places, max(size, 1) + 1):
                    break

    def _grows(self, shapes: Shapes, places: list[tuple[str, int]], size: int) -> bool:
        def grown(size: int) -> Shapes:
            return {
                n: tuple(size if (n, d) in places else s for d, s in enumerate(shapes[n])) for n in shapes
            }

        known = len(self._graphs)
        for attempt in range(size, size + 3):
            graph = self._probe(grown(attempt))
            if graph is None or not all(isinstance(graph.shape(name)[dim], int) for name, dim in places):
                return graph is not None
        # Each size has a path of its own, as in a loop over rows. Only sizes that were asked for are kept.
        for _ in self._graphs[known:]:
            self._graphs.pop()
            self._fresh.pop()
        name, dim = places[0]
        for batch_size in self._batch_sizes if dim == 0 else ():
            self._probe(grown(batch_size))
        self._result.gaps.add(
            f"each size of dimension {dim} of {self._calls[0].paths[name]} takes its own path"
        )
        return True

    def _neighbours(self, graph: Graph, shapes: Shapes) -> Iterator[tuple[Shapes, bool]]:
        sizes = _sizes(graph, shapes)
        edges = {number + step for guard in graph.guards for number in _numbers(guard) for step in (-1, 0, 1)}
        for symbol, size in sizes.items():
            others = {
                1,
                2,
                size + 1,
                2 * max(sizes.values()),
                1024,
                *self._batch_sizes,
                *sizes.values(),
                *edges,
            }
            for other in sorted(number for number in others if number > 0):
                moved = sizes | {symbol: other}
                yield (
                    {n: tuple(evaluate(s, moved) for s in t.shape) for n, t in graph.inputs.items()},
                    other == 1,
                )

    def _probe(self, shapes: Shapes) -> Graph | None:
        """The variant for these shapes. If they do not trace, a call with them is refused at run time."""
        if graph := self._covering(shapes):
            return graph
        too_large = any(
            min(s, default=1) < 1 or torch.Size(s).numel() > _LARGEST_PROBE for s in shapes.values()
        )
        if too_large or shapes in self._failed or len(self._failed) >= MAX_VARIANTS:
            return None
        try:
            return self._trace(shapes)
        except TraceError as error:
            if not error.is_model_error:
                raise
            self._failed.append(shapes)
            return None

    def _trace(self, shapes: Shapes) -> Graph:
        graph, exports = trace_call(self._root, self._calls[0].resized(shapes), self._device)
        self._graphs.append(graph)
        self._fresh.append((graph, shapes))
        self._result.exports += exports
        return graph

    def _covering(self, shapes: Shapes) -> Graph | None:
        for graph in self._graphs:
            sizes = _sizes(graph, shapes)
            fits = all(
                tuple(evaluate(s, sizes) for s in t.shape) == shapes[n] for n, t in graph.inputs.items()
            )
            if fits and all(evaluate(guard, sizes) for guard in graph.guards):
                return graph
        return None


def _sizes(graph: Graph, shapes: Shapes) -> dict[str, int]:
    pairs = [
        pair for name, type in graph.inputs.items() for pair in zip(type.shape, shapes[name], strict=True)
    ]
    return {symbol: size for symbol, size in pairs if isinstance(symbol, str)}


def _numbers(expr: Expr) -> Iterator[int]:
    if isinstance(expr, tuple):
        for part in expr[1:]:
            yield from _numbers(part)
    elif isinstance(expr, int):
        yield abs(expr)
