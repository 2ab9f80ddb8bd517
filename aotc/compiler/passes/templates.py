"""Rewrites the ops that read a tensor only for its dtype or its shape, as `x.type_as(y)` reads `y`.

A plan knows both. Left in, such an operand would look like a use of its values to the passes that follow
dimensions, which would then refuse the model or leave a block unsplit.
"""

from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.simplify import shape_arg
from aotc.ir.plan import Const, Op, tensors_read, writes

_CASTS = ("aten.type_as.default", "aten.to.other")


def drop_templates(graph: Graph) -> None:
    """Spells out each dtype and shape that an op of a graph with no branches takes from another tensor."""
    graph.steps = [_spelt_out(graph, step) if isinstance(step, Op) else step for step in graph.steps]
    graph.prune()


def _spelt_out(graph: Graph, op: Op) -> Op:
    if op.op == "aten.expand_as.default":
        shape = shape_arg(graph.types[writes(op)[0]])
        return replace(op, op="aten.expand.default", args=(op.args[0], shape))
    if op.op in _CASTS:
        before, after = graph.types[tensors_read(op)[0]], graph.types[writes(op)[0]]
        if before.host == after.host:
            return replace(
                op, op="aten.to.dtype", args=(op.args[0], Const("dtype", after.dtype), *op.args[2:])
            )
    return op
