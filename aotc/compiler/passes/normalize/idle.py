"""Drops the steps of a decoder that give their input back, which transformers puts around each mixer's core.

It splits no tokens off the end of the input and joins the one part again, which would look as if tokens were
mixed. And it squeezes a convolution's weight, which every step would otherwise copy for the cut.
"""

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated
from aotc.compiler.passes.simplify import RESHAPE
from aotc.ir.plan import tensors_read, writes


def drop_idle(graph: Graph) -> None:
    """Makes the readers of such a step's result read its input."""
    if any(mutated(op) for op in graph.ops()):
        return
    weights = {name: name for name in graph.weights}
    same: dict[str, str] = {}
    for op in graph.ops():
        read = tensors_read(op)
        if op.op == RESHAPE and read[0] in weights:
            source = weights[writes(op)[0]] = weights[read[0]]
        elif base_name(op) in ("tensor_split", "cat") and len(read) == 1:
            source = read[0]
        else:
            continue
        same |= {out: source for out in writes(op) if graph.types[out] == graph.types[source]}
    graph.rename(same)
    graph.prune()
