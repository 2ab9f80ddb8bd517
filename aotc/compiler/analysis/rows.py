"""Proves that the tokens of a flat batch affect each other only through stateful layers."""

from collections.abc import Collection

from aotc.compiler.analysis.axes import operand_dims
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_ours, mutated
from aotc.ir.expr import symbols
from aotc.ir.plan import Op, Ref, symbols_read, tensors_read, writes

_FILLS = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}


def mixing_op(graph: Graph, counts: Collection[str], selector: str) -> Op | None:
    """The first op whose result for one token could depend on another token or on its place in the batch.

    `counts` are the symbols that count tokens. Indexing by the input `selector` may pick among them.
    """

    def token_dims(name: str) -> list[int]:
        shape = graph.shape(name) if name in graph.types else ()
        return [dim for dim, size in enumerate(shape) if set(symbols(size)) & set(counts)]

    # A change in place cannot be followed, and it stops the rest from being simplified, so it is the cause.
    for op in sorted(graph.ops(), key=lambda op: not mutated(op)):
        operands = {name: dims for name in tensors_read(op) if (dims := token_dims(name))}
        sized = set(symbols_read(op)) & set(counts)
        if is_ours(op) or base_name(op) in _FILLS or not (operands or sized):
            continue
        if sized and base_name(op) not in ("reshape", "expand"):
            return op
        if base_name(op) == "index" and isinstance(op.args[1], tuple) and op.args[1][-1] == Ref(selector):
            operands.pop(tensors_read(op)[0], None)
        for out in writes(op):
            dims = token_dims(out)
            sources = operand_dims(graph, op, out, dims[0]) if len(dims) == 1 else None
            if sources is None or {name: [dim] for name, dim in sources.items()} != operands:
                return op
    return None
