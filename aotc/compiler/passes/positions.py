"""Makes a decoder's graph read from its inputs what the model works out from a whole sequence."""

from collections.abc import Collection
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import replace_steps
from aotc.compiler.passes.simplify import shape_arg
from aotc.ir.plan import Op, Ref, Sym, tensors_read, writes

_POSITIONS, _LAST_POSITIONS = "positions", "last_positions"


def index_by_positions(graph: Graph) -> bool:
    """Puts the positions in the place of each `arange(tokens) + cached`, and says whether there was one.

    That is how a layer that is not given the positions numbers its tokens. A trace has no cache, so `cached`
    is 0 there. An `arange` with nothing added would start again at each step of eager's, and stays.
    """
    lengths = {Sym(graph.shape(name)[0]) for name in ("token_ids", _POSITIONS)}
    counts = {
        Ref(writes(op)[0]) for op in graph.ops() if op.op == "aten.arange.default" and op.args[0] in lengths
    }
    indices = [
        writes(op)[0]
        for op in graph.ops()
        if op.op == "aten.add.Tensor" and op.args[0] in counts and op.args[1] == 0
    ]
    same = {name: _POSITIONS for name in indices if graph.types[name].dtype == "int64"}
    if same:
        graph.rename(same)
        graph.prune()
    return bool(same)


def add_last_positions(graph: Graph, modules: Collection[str]) -> None:
    """Adds an input with the last position of each token's sequence. These modules read it for the positions.

    Each must be one op, whose first argument has one position for each token.
    """
    graph.arguments[_LAST_POSITIONS] = Ref(_LAST_POSITIONS)
    graph.inputs[_LAST_POSITIONS] = graph.types[_LAST_POSITIONS] = graph.types[_POSITIONS]
    changes: dict[str, list[Op]] = {}
    for op in graph.ops():
        if op.module in modules:
            steps, type = list[Op](), graph.types[tensors_read(op)[0]]
            last = graph.emit(
                steps, "aten.expand.default", (Ref(_LAST_POSITIONS), shape_arg(type)), type, module=op.module
            )
            graph.bases[last.name] = _LAST_POSITIONS
            changes[writes(op)[0]] = [*steps, replace(op, args=(last, *op.args[1:]))]
    replace_steps(graph, changes)
