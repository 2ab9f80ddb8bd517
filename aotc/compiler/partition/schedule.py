"""Orders a graph's ops into runs: those that become a piece, and the cuts between them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from aotc.compiler.cut_kinds import IN_PLACE
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_pointwise, mutated
from aotc.ir.expr import symbols
from aotc.ir.plan import Branch, Op, Step, reads, tensors_read, writes

_FIRST = -1  # the phase of cuts that need only the numbers in the call, which so part no two pieces


def runs(graph: Graph, steps: Sequence[Step]) -> list[list[Op]]:
    """The ops of `steps`, less the branch or return that ends it, in runs that are all cuts or all not."""
    ops = [step for step in steps if isinstance(step, Op)]
    phases = _earliest_phases(graph, ops)
    if not any(mutated(op) for op in graph.ops()):
        _sink(graph, ops, phases)
    order = sorted(range(len(ops)), key=phases.__getitem__)
    return [list(run) for _, run in itertools.groupby([ops[i] for i in order], lambda op: bool(op.cut))]


def pin_mutations(graph: Graph) -> None:
    """Makes cuts of the in-place ops that compiled code could not reproduce.

    A piece gets copies of its inputs' values and returns fresh tensors, so it can change only memory that it
    made itself. Any other change, and every view of that memory, is left to torch, on the real tensors.
    """
    while any(mutated(op) for op in graph.ops()):
        pinned = set()
        for run in _all_runs(graph, graph.steps):
            compiled = {name for op in run if not op.cut for name in writes(op)}
            pinned |= {graph.root(name) for op in run for name in mutated(op)} - compiled
        if any(map(graph.is_outside, pinned)):
            # Any of the arguments and weights may be views of one another.
            pinned |= {*graph.inputs, *graph.weights}
        steps = _pin(graph, graph.steps, pinned)
        if steps == graph.steps:
            return
        graph.steps = steps


def _all_runs(graph: Graph, steps: Sequence[Step]) -> Iterator[list[Op]]:
    yield from runs(graph, steps)
    if isinstance(steps[-1], Branch):
        yield from _all_runs(graph, steps[-1].then)
        yield from _all_runs(graph, steps[-1].otherwise)


def _pin(graph: Graph, steps: Sequence[Step], pinned: set[str]) -> list[Step]:
    result = []
    for step in steps:
        if isinstance(step, Branch):
            sides = [tuple(_pin(graph, side, pinned)) for side in (step.then, step.otherwise)]
            step = Branch(step.condition, *sides)
        elif isinstance(step, Op) and not step.cut:
            touched = mutated(step) + [name for name in writes(step) if name in graph.bases]
            if any(graph.root(name) in pinned for name in touched):
                step = replace(step, cut=IN_PLACE)
        result.append(step)
    return result


def _earliest_phases(graph: Graph, ops: list[Op]) -> list[int]:
    """For each op, the first phase in which it can run. Even phases are pieces, and odd ones are cuts."""
    made: dict[str, int] = defaultdict(int, dict.fromkeys(graph.numbers(), _FIRST))
    changed: dict[str, int] = defaultdict(int)
    used: dict[str, int] = defaultdict(int)
    phases, floor, latest = [], 0, 0

    def memory(names: list[str]) -> list[str]:
        return ["outside" if graph.is_outside(root) else root for root in map(graph.root, names)]

    for op in ops:
        sizes = symbols(*[size for name in tensors_read(op) for size in graph.shape(name)])
        read, written = memory(tensors_read(op)), memory(mutated(op))
        fixed = op.cut is not None and not op.cut.movable
        phase = max(
            latest if fixed else floor,
            *[made[name] for name in (*reads(op), *sizes)],
            *[changed[root] for root in read],
            *[used[root] for root in written],
            0,
        )
        phase += phase % 2 != bool(op.cut)
        if op.cut and not fixed and not floor and {made[name] for name in reads(op)} == {_FIRST}:
            phase = _FIRST
        phases.append(phase)
        floor, latest = phase if fixed else floor, max(latest, phase)
        made.update(dict.fromkeys(writes(op), phase))
        changed.update(dict.fromkeys(written, phase))
        used.update({root: max(used[root], phase) for root in read})
    return phases


def _sink(graph: Graph, ops: list[Op], phases: list[int]) -> None:
    """Moves views, and work on weights alone, to where they are first used, so they are not copied there.

    So too an activation of a linear layer's result, which would else be a kernel of its own.
    """
    activated = set() if graph.checked else _activations(graph, ops)
    constant = set(graph.weights) | {name for op in graph.setup for name in writes(op)}
    for op in ops:
        if not op.cut and constant.issuperset(reads(op)):
            constant.update(writes(op))
    first_use: dict[str, int] = {}
    for index in reversed(range(len(ops))):
        op, out = ops[index], writes(ops[index])
        uses = [first_use[name] for name in out if name in first_use]
        if uses and not op.cut and all(n in constant or n in activated or n in graph.bases for n in out):
            phases[index] = max(phases[index], min(uses) - min(uses) % 2)
        for name in reads(op):
            first_use[name] = min(first_use.get(name, phases[index]), phases[index])


def _activations(graph: Graph, ops: list[Op]) -> set[str]:
    """The results of the elementwise functions that are all that reads a linear layer's result."""
    linears = {name for op in ops if base_name(op) == "linear" for name in writes(op)}
    readers = Counter(name for op in ops for name in tensors_read(op))
    return {
        writes(op)[0]
        for op in ops
        if len(read := tensors_read(op)) == 1 and read[0] in linears and readers[read[0]] == 1
        if is_pointwise(op) and [graph.types.get(name) for name in writes(op)] == [graph.types[read[0]]]
    }
