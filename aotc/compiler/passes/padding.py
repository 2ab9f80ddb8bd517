"""Keeps the rows that only pad a decoder's batch from choosing experts, whose weights would be read."""

from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.operators import named_arguments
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
        replace_steps(graph, changes | _sorted_choices(graph))
    return bool(changes)


def _sorted_choices(graph: Graph) -> dict[str, list[Op]]:
    """A sorted top-k for each that may be in any order.

    A padding row pairs its own shares with another row's experts, so without one order it would have no one
    result, and compiled code could not be checked.
    """
    changes = {}
    for op in graph.ops():
        if op.op == "aten.topk.default" and writes(op) and not (given := named_arguments(op))["sorted"]:
            args = (given["self"], given["k"], given["dim"], given["largest"])
            changes[writes(op)[0]] = [replace(op, args=args, kwargs={})]
    return changes
