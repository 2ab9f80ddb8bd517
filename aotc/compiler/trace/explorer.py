"""Traces calls of one form at as many sizes as it takes to cover their sizes, and at others if that is cheap.

A dimension is `dynamic` if it is meant to vary, and only `tried` if no example says so. The first kind is
explored. The second is whatever the traces that are needed anyway make of it, unless the graph is small.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from aotc.compiler.check.sizes import meets
from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example, Traced, check_keyword_order, trace_call
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.compiler.trace.neighbours import (
    Place,
    enlarged,
    grown,
    is_likely,
    is_tiny,
    is_too_large,
    moved,
    parted,
    unused_size,
)
from aotc.compiler.trace.numbers import builtin_floats
from aotc.compiler.trace.sizes import (
    Shapes,
    covers,
    fixed_sizes,
    samples,
    shapes_at,
    sizes_of,
)
from aotc.ir.expr import symbols

MAX_VARIANTS = 16
SMALL = 300  # ops; a larger graph takes so long to trace and compile that only likely sizes are explored
_MOST_GUESSES = 4  # traces that no call is known to need
_GUESSED_OPS = 100  # in all of those


@dataclass(eq=False)
class _Found:
    """A trace, and the shapes that it was made with."""

    traced: Traced
    shapes: Shapes

    @property
    def graph(self) -> Graph:
        return self.traced.graph


@dataclass
class Explorer:
    """Covers the sizes of `calls`, with the numbers of the first. `gaps` say why some sizes have no graph."""

    root: object
    calls: list[Example]
    device: torch.device
    batch_sizes: Sequence[int]
    gaps: set[str] = field(default_factory=set)
    _found: list[_Found] = field(default_factory=list)
    _fresh: deque[_Found] = field(default_factory=deque)
    _failed: list[Shapes] = field(default_factory=list)
    _guesses: int = 0
    _spent: int = 0
    _has_unexplored: bool = False

    def run(self) -> list[Traced]:
        """The traces, in the order in which a call is to try them."""
        call = self.calls[0]
        given = sorted((each.shapes for each in self.calls), key=lambda shapes: len(_ones(shapes)))
        # One trace at another batch size is likely to serve this one too.
        rows = [(name, dim) for name, dim in _ones(given[0]) if dim == 0 and dim in call.dynamic[name]]
        if rows and rows[0][0] == next(name for name, shape in given[0].items() if shape):
            self._frees(given[0], rows, 2)
        for shapes in given:
            if not self._covering(shapes):
                self._trace(shapes)
        check_keyword_order(self.root, call.resized(self._found[0].shapes), self._found[0].graph, self.device)
        for shapes in given:
            self._free(shapes)
        self._free_ones(given[0])
        last = self._found[-1]
        with contextlib.suppress(TraceError):
            self._probe(enlarged(last.graph, last.shapes, self._steady(last), self._covering))
        self._explore(len(given))
        for found in self._found:
            self._choose_sizes(found, [shapes for shapes in given if self._covering(shapes) is found])
        return [found.traced for found in self._found]

    def _explore(self, given: int) -> None:
        ones: deque[Shapes] = deque()
        guesses: deque[tuple[_Found, Shapes]] = deque()
        while self._fresh or ones or guesses:
            if self._fresh:
                found = self._fresh.popleft()
                for shapes, size, is_needed in self._neighbours(found):
                    if not is_needed:
                        guesses.append((found, shapes))
                    elif size == 1:
                        ones.append(shapes)
                    elif self._probe(shapes) and len(self._found) > MAX_VARIANTS + given:
                        raise TraceError(f"its branches on sizes make more than {MAX_VARIANTS} paths")
                guesses += [(found, shapes) for shapes in parted(found.graph, found.shapes)]
            elif not ones:
                self._guess(*guesses.popleft())
            # Dynamo treats 1 apart. These come after the others, so they are what the limit leaves out.
            elif len(self._found) < MAX_VARIANTS:
                self._probe(ones.popleft())
            elif not self._covering(ones.popleft()):
                self.gaps.add(f"its dimensions can be 1 in more than {MAX_VARIANTS} ways")

    def _neighbours(self, found: _Found) -> Iterator[tuple[Shapes, int, bool]]:
        """Shapes with one size changed, that size, and whether a call is promised code for them."""
        graph, steady = found.graph, self._steady(found)
        sizes, is_small = sizes_of(graph, found.shapes), _ops(graph) <= SMALL
        for symbol, other in moved(graph, sizes, self.batch_sizes):
            is_wanted = is_small or is_likely(other, sizes[symbol]) or other in self.batch_sizes
            yield shapes_at(graph, sizes | {symbol: other}), other, is_wanted and symbol not in steady
        # No change of a single size need reach the other side of what is asked of several.
        self._has_unexplored |= any(len(symbols(each)) > 1 for each in graph.conditions)

    def _guess(self, near: _Found, shapes: Shapes) -> None:
        """Traces shapes that no call is known to need, if that is cheap. Else they are left to Python."""
        if self._covering(shapes) or is_too_large(shapes):
            return
        graph = near.graph
        is_cheap = self._guesses < _MOST_GUESSES and self._spent + _ops(graph) <= _GUESSED_OPS
        # A trace may take as much longer as a size is larger, as it does for a `split`.
        sizes, traced = sizes_of(graph, shapes), sizes_of(graph, near.shapes)
        is_far = meets(sizes, graph.conditions) and not all(map(is_likely, sizes.values(), traced.values()))
        if is_cheap and not is_far and not any(is_tiny(found.graph, shapes) for found in self._found):
            self._guesses += 1
            with contextlib.suppress(TraceError):
                self._spent += _ops(self._trace(shapes).graph)
        else:
            self._has_unexplored = True

    def _free(self, shapes: Shapes) -> None:
        """Tries another size wherever the trace fixed a dimension that was meant to be dynamic."""
        found = self._covering(shapes)
        assert found is not None
        shapes, dynamic = found.shapes, self.calls[0].dynamic
        fixed = [(n, d) for n in shapes for d in sorted(dynamic[n]) if _pins(found.graph, [(n, d)])]
        for size in sorted({shapes[name][dim] for name, dim in fixed}):
            group = [(name, dim) for name, dim in fixed if shapes[name][dim] == size]
            # Equal sizes need not be related, so fewer of them are tried if all together do not trace.
            subsets = [group, [place for place in group if place[1] == 0], *[[place] for place in group]]
            for places in filter(None, subsets):
                if self._grows(shapes, places, max(size, 1) + 1):
                    break

    def _grows(self, shapes: Shapes, places: list[Place], size: int) -> bool:
        known = list(self._found)
        for attempt in range(size, size + 3):
            found = self._probe(grown(shapes, places, attempt))
            if found is None or not _pins(found.graph, places):
                return found is not None
        # Each size has a path of its own, as in a loop over rows. Only sizes that were asked for are kept.
        self._keep(known)
        name, dim = places[0]
        for batch_size in self.batch_sizes if dim == 0 else ():
            self._probe(grown(shapes, places, batch_size))
        self.gaps.add(f"each size of dimension {dim} of {self.calls[0].paths[name]} takes its own path")
        return True

    def _free_ones(self, shapes: Shapes) -> None:
        """Tries another size where every example has 1, which Dynamo takes for a constant."""
        tried, failures = self.calls[0].tried, 0
        left = [(name, dim) for name, dim in _ones(shapes) if dim in tried.get(name, ())]
        by_dim = [[place for place in left if place[1] == dim] for dim in sorted({dim for _, dim in left})]
        for group in map(list, dict.fromkeys(map(tuple, [left, *by_dim, *[[place] for place in left]]))):
            if not group or not set(group) <= set(left) or failures == _MOST_GUESSES:
                continue
            # The latest trace has every size so far in general position.
            start = self._found[-1].shapes if set(group) <= set(_ones(self._found[-1].shapes)) else shapes
            if self._frees(start, group, unused_size(start)):
                left = [place for place in left if place not in group]
            else:
                failures += 1

    def _frees(self, shapes: Shapes, places: list[Place], size: int) -> bool:
        """Whether these dimensions are dynamic in a trace at another size. If not, nothing is kept of it."""
        known, other = list(self._found), grown(shapes, places, size)
        try:
            if not _pins(self._trace(other).graph, places):
                return True
        except TraceError as error:
            if isinstance(error, Refusal) and not self._found:
                raise
            self._failed += [other] if error.is_model_error else []
        self._keep(known)
        return False

    def _choose_sizes(self, found: _Found, served: list[Shapes]) -> None:
        graph, traced = found.graph, sizes_of(found.graph, found.shapes)
        seen = [sizes_of(graph, shapes) for shapes in served]
        # A batch size gets code at the examples' other sizes, which a graph for another branch may not take.
        usual = sizes_of(graph, (served or [self.calls[0].shapes])[0])
        steady = {name: size for name, size in usual.items() if name in self._steady(found)}
        for each in (graph, *found.traced.rewrapped):
            each.has_gaps = self._has_unexplored
            each.assumptions |= builtin_floats(each)
            each.fixed = fixed_sizes(graph, seen, traced, self.batch_sizes, steady)
            each.samples = (
                samples(graph, traced, steady) if steady or len(traced) > 1 or self.calls[0].numbers else ()
            )

    def _steady(self, found: _Found) -> set[str]:
        """The symbols that stand for no dimension that is meant to vary."""
        inputs, dynamic = found.graph.inputs, self.calls[0].dynamic
        meant = {inputs[name].shape[dim] for name in inputs for dim in dynamic[name]}
        return sizes_of(found.graph, found.shapes).keys() - meant

    def _probe(self, shapes: Shapes) -> _Found | None:
        """The trace for these shapes. If they do not trace, a call with them is refused at run time."""
        if found := self._covering(shapes):
            return found
        if is_too_large(shapes) or shapes in self._failed:
            return None
        is_small = all(_ops(found.graph) <= SMALL for found in self._found)
        if len(self._failed) >= (MAX_VARIANTS if is_small else _MOST_GUESSES):
            self._has_unexplored |= not is_small
            return None
        try:
            return self._trace(shapes)
        except TraceError as error:
            if not error.is_model_error:
                raise
            self._failed.append(shapes)
            return None

    def _trace(self, shapes: Shapes) -> _Found:
        new = _Found(trace_call(self.root, self.calls[0].resized(shapes), self.device), shapes)
        if not covers(new.graph, shapes, self.calls[0].numbers):
            raise TraceError("its trace does not hold for the numbers that it was given")
        self._keep([old for old in self._found if not self._supersedes(new, old)])
        self._found.append(new)
        self._fresh.append(new)
        return new

    def _supersedes(self, new: _Found, old: _Found) -> bool:
        """Whether `new` has a dynamic size where `old` has 1, and serves each example that `old` does."""
        wider = set(_dynamic_places(new.graph)) > set(_dynamic_places(old.graph))
        served = [old.shapes, *[call.shapes for call in self.calls if self._covering(call.shapes) is old]]
        return wider and all(covers(new.graph, shapes, self.calls[0].numbers) for shapes in served)

    def _keep(self, kept: list[_Found]) -> None:
        self._found, self._fresh = kept, deque(found for found in self._fresh if found in kept)

    def _covering(self, shapes: Shapes) -> _Found | None:
        return next((each for each in self._found if covers(each.graph, shapes, self.calls[0].numbers)), None)


def _ops(graph: Graph) -> int:
    return sum(1 for _ in graph.ops())


def _ones(shapes: Shapes) -> list[Place]:
    return [(name, dim) for name, shape in shapes.items() for dim, size in enumerate(shape) if size == 1]


def _dynamic_places(graph: Graph) -> list[Place]:
    sizes = [(name, dim, size) for name, type in graph.inputs.items() for dim, size in enumerate(type.shape)]
    return [(name, dim) for name, dim, size in sizes if not isinstance(size, int)]


def _pins(graph: Graph, places: list[Place]) -> bool:
    return set(places).isdisjoint(_dynamic_places(graph))
