"""Pipeline parallelism, as a pass that gives each stage a run of a decoder's layers.

A stage receives what it needs from the one before and sends on what later ones need. The last sends the
result back to all the others.
"""

import re
from collections.abc import Sequence

from aotc.compiler.graph import Graph
from aotc.compiler.operators import has_effect, is_ours, mutated
from aotc.compiler.passes.simplify import shape_arg
from aotc.errors import BuildError
from aotc.ir.plan import Cut, Op, Ref, Step, tensors_read, writes
from aotc.ops.library import RECEIVE, SEND

_LAYER = re.compile(r"(.*?\.\d+)(\.|$)")
_BETWEEN_STAGES = Cut("passes a tensor between stages")


def split_stages(graph: Graph, ranks: Sequence[int]) -> list[Graph]:
    """The graph of each stage, given the rank that runs each."""
    if len(ranks) == 1:
        return [graph]
    ops, end = list(graph.ops()), graph.steps[-1]
    if odd := next((op for op in ops if mutated(op)), None):
        raise BuildError(f"{odd.op} in {odd.module} changes a tensor in place", "build it without --pp")
    starts = _starts(ops, len(ranks))
    common = _common(graph, ops)
    crossing = [_crossing(ops[:start], [*ops[start:], end], common) for start in starts[:-1]]
    results, stages = tensors_read(end), []
    for stage in range(len(ranks)):
        steps: list[Step] = [_receive(graph, name, ranks[stage - 1]) for name in crossing[stage]]
        received = set(crossing[stage])
        steps += [op for op in ops[: starts[stage]] if common.issuperset(writes(op)) and op.out]
        steps += ops[starts[stage] : starts[stage + 1]]
        if stage + 1 < len(ranks):
            steps += [_send(name, ranks[stage + 1]) for name in crossing[stage + 1]]
            steps += [_receive(graph, name, ranks[-1]) for name in results]
            received.update(results)
        else:
            steps += [_send(name, rank) for rank in ranks[:-1] for name in results]
        local = graph.copy()
        local.steps = [*steps, end]
        local.bases = {name: base for name, base in graph.bases.items() if name not in received}
        local.prune()
        stages.append(local)
    return stages


def _starts(ops: list[Op], stages: int) -> list[int]:
    """Where each stage starts, then the end. Earlier stages take the spare layers: the last has the head."""
    layers = [match[1] if (match := _LAYER.match(op.module)) else None for op in ops]
    firsts = [layers.index(layer) for layer in dict.fromkeys(layers) if layer]
    if len(firsts) < stages:
        raise BuildError(
            f"it has {len(firsts)} layers, too few for {stages} pipeline stages",
            f"use --pp {max(len(firsts), 1)} or less",
        )
    return [0, *[firsts[-(-len(firsts) * stage // stages)] for stage in range(1, stages)], len(ops)]


def _common(graph: Graph, ops: list[Op]) -> set[str]:
    """What follows from the inputs with no parameter, as RoPE's tables do: each stage computes it."""
    known = {*graph.inputs, *[name for name, weight in graph.weights.items() if weight.stored]}
    for op in ops:
        if not is_ours(op) and not has_effect(op) and known.issuperset(tensors_read(op)):
            known.update(writes(op))
    return known


def _crossing(before: list[Op], after: list[Step], common: set[str]) -> list[str]:
    needed = {name for step in after for name in tensors_read(step)} - common
    return [name for op in before for name in writes(op) if name in needed]


def _send(name: str, rank: int) -> Op:
    return Op(SEND, (Ref(name), rank), (), cut=_BETWEEN_STAGES)


def _receive(graph: Graph, name: str, rank: int) -> Op:
    type = graph.types[name]
    return Op(RECEIVE, (shape_arg(type), type.dtype, rank), (name,), cut=_BETWEEN_STAGES)
