"""Keeps the rows that only pad a decoder's batch from choosing experts, whose weights would be read."""

from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import replace_steps
from aotc.ir.plan import Arg, Op, Ref, TensorType, writes
from aotc.ops.library import EXPERT_LINEAR

_IS_PADDING = "is_padding"


def route_padding(graph: Graph) -> bool:
    """Adds an input that marks such rows, which then take the first row's experts. False if none has any."""
    tokens = graph.shape("token_ids")[0]
    routed: dict[Arg, Ref] = {}
    changes: dict[str, list[Op]] = {}
    for op in graph.ops():
        if op.op != EXPERT_LINEAR or not isinstance(ids := op.args[3], Ref) or graph.shape(ids)[0] != tokens:
            continue
        steps, type = list[Op](), graph.types[ids.name]
        if ids not in routed:
            row = replace(type, shape=type.shape[1:])
            first = graph.emit(steps, "aten.select.int", (ids, 0, 0), row, module=op.module)
            graph.bases[first.name] = ids.name
            args = (Ref(_IS_PADDING), first, ids)
            routed[ids] = graph.emit(steps, "aten.where.self", args, type, module=op.module)
        changes[writes(op)[0]] = [*steps, replace(op, args=(*op.args[:3], routed[ids], *op.args[4:]))]
    if changes:
        graph.arguments[_IS_PADDING] = Ref(_IS_PADDING)
        graph.inputs[_IS_PADDING] = graph.types[_IS_PADDING] = TensorType((tokens, 1), "bool")
        replace_steps(graph, changes)
    return bool(changes)
