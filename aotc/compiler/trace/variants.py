"""Traces the calls of a callable, with every dimension and number left free that its code allows."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.compat.residue import without_residue
from aotc.compiler.trace.dynamo import Export
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.compiler.trace.explorer import SMALL, Explorer
from aotc.compiler.trace.numbers import free_numbers, number_paths, other_kinds, slows_calls
from aotc.compiler.trace.pinned import pins_of
from aotc.compiler.trace.sizes import covers
from aotc.compiler.trace.ways import trace_each_way

# What a trace may leave free: the path of a number, or the size that some dimensions have in the examples.
Freedom: TypeAlias = str | int
_MOST_RETRIES = 6
_MOST_KINDS = 4  # traces for numbers of another type than the examples have
_MOST_VALUES = 2  # that get a trace of their own, where a free number makes for slower code


@dataclass
class Variants:
    """The graphs of a callable, and what Dynamo saw making them.

    `gaps` say why some sizes have no graph. `pins` say what each form of call is pinned to.
    `rewrapped` are as in `Traced`, until they join the others.
    """

    graphs: list[Graph] = field(default_factory=list)
    exports: list[Export] = field(default_factory=list)
    gaps: set[str] = field(default_factory=set)
    pins: list[str] = field(default_factory=list)
    rewrapped: list[Graph] = field(default_factory=list)

    def add(self, other: "Variants") -> None:
        """Takes on all that `other` has."""
        self.graphs += other.graphs
        self.exports += other.exports
        self.rewrapped += other.rewrapped
        self.gaps |= other.gaps
        self.pins += [pin for pin in other.pins if pin not in self.pins]


def trace_variants(
    root: object, examples: Sequence[Example], device: torch.device, batch_sizes: Sequence[int]
) -> Variants:
    """Traces each example, then the other sizes and types of number that are worth a trace."""
    result, cover = Variants(), functools.partial(_cover, root, device, batch_sizes)
    forms = _by_form(examples, lambda call: free_numbers(call, number_paths(call)))
    with without_residue(root):
        freest = [_freest(_with_varying_dims(calls), cover) for calls in forms]
        known = {call.form for calls, _ in freest for call in calls}
        for calls, found in freest:
            result.add(_with_other_numbers(calls, found, cover, known))
    own = {repr(graph.arguments) for graph in result.graphs}
    others = [graph for graph in result.rewrapped if repr(graph.arguments) not in own]
    return replace(result, graphs=result.graphs + others, rewrapped=[])


def _by_form(calls: Iterable[Example], seen_as: Callable[[Example], Example]) -> list[list[Example]]:
    forms: dict[str, list[Example]] = {}
    for call in calls:
        forms.setdefault(seen_as(call).form, []).append(call)
    return list(forms.values())


def _with_varying_dims(calls: list[Example]) -> list[Example]:
    dynamic = {}
    for name in calls[0].tensors:
        sizes = zip(*[call.tensors[name].shape for call in calls], strict=True)
        varying = {dim for dim, seen in enumerate(sizes) if len(set(seen)) > 1}
        dynamic[name] = frozenset(varying.union(*[call.dynamic[name] for call in calls]))
    return [replace(call, dynamic=dynamic) for call in calls]


def _freest(
    calls: list[Example], cover: Callable[[list[Example]], Variants]
) -> tuple[list[Example], Variants]:
    """The calls with as much left free as traces, and their variants. It fails only if nothing is free."""
    first = calls[0]
    steady = {
        name: {dim: size for dim, size in enumerate(shape) if dim not in first.dynamic[name]}
        for name, shape in first.shapes.items()
        if first.paths[name] not in first.listed
    }
    sizes: list[Freedom] = [*dict.fromkeys(size for dims in steady.values() for size in dims.values())]
    every = [*sizes, *number_paths(first)]

    def attempt(free: list[Freedom]) -> tuple[list[Example], Variants]:
        tried = {name: frozenset(dim for dim in dims if dims[dim] in free) for name, dims in steady.items()}
        paths = [path for path in free if isinstance(path, str)]
        freed = [free_numbers(replace(call, tried=tried), paths) for call in calls]
        return freed, cover(freed)

    # The code needs the value of a number more often than that of a size.
    for kept in map(list, dict.fromkeys(map(tuple, (every, sizes, [])))):
        try:
            best = attempt(kept)
            break
        except TraceError as error:
            if isinstance(error, Refusal) or not kept:
                raise
    for freedom in [each for each in every if each not in kept][:_MOST_RETRIES]:
        if {*kept, freedom} not in ({*every}, {*sizes}):
            with contextlib.suppress(TraceError):
                best = attempt([*kept, freedom])
                kept.append(freedom)
    return best


def _cover(root: object, device: torch.device, batch_sizes: Sequence[int], calls: list[Example]) -> Variants:
    """The variants for calls that differ only in their sizes and numbers."""
    result = Variants()

    def explore(calls: list[Example]) -> list[Graph]:
        graphs: list[Graph] = []
        while calls:
            # Those that are left take the other side of a branch on a number.
            explorer = Explorer(root, calls, device, batch_sizes)
            for traced in explorer.run():
                graphs.append(traced.graph)
                result.rewrapped += traced.rewrapped
                result.exports += traced.exports
            result.gaps |= explorer.gaps
            calls = [c for c in calls[1:] if not any(covers(graph, c.shapes, c.numbers) for graph in graphs)]
        result.graphs += graphs
        return graphs

    for alike in _by_form(calls, lambda call: call):
        trace_each_way(alike, explore)
    result.pins = [*filter(None, [pins_of(calls, result.graphs)])]
    return result


def _with_other_numbers(
    calls: list[Example], found: Variants, cover: Callable[[list[Example]], Variants], known: set[str]
) -> Variants:
    """`found`, with faster variants for the examples' own numbers, and variants for other types of number."""
    first, result = found.graphs[0], Variants()
    exact = [call.with_constants() for call in calls]
    if any(map(slows_calls, found.graphs)) and len(_by_form(exact, lambda call: call)) <= _MOST_VALUES:
        with contextlib.suppress(TraceError):
            result.add(replace(cover(exact), pins=[]))
            for graph in (*found.graphs, *found.rewrapped):
                graph.fixed = ()
    result.add(found)
    # A large graph gets the first kind alone.
    most = min(_MOST_KINDS, max(1, 4 * SMALL // max(1, sum(1 for _ in first.ops()))))
    others = [each for each in other_kinds(calls, first) if each[0].form not in known]
    for other in others[:most]:
        known.add(other[0].form)
        with contextlib.suppress(TraceError):
            result.add(replace(cover(other), pins=[]))
    return result
