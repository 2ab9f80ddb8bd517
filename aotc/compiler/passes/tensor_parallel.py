"""Tensor parallelism, as a pass on a decoder's graph.

A block is split when a linear layer's input can be followed back, one part of one dimension at a time, to
the outputs of other linear layers. Each rank then computes its part, and an all-reduce adds the results.
Nothing is assumed about a model: a block that cannot be proved to split runs whole on every rank.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from aotc.compiler.analysis.axes import operand_dims
from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import base_name
from aotc.compiler.passes.linears import Linear, as_linear, replace_steps, routers, split_fused
from aotc.compiler.passes.simplify import RESHAPE, shape_arg
from aotc.compiler.passes.stateful import example_arguments, layer_of
from aotc.ir.expr import Expr
from aotc.ir.plan import Arg, Op, Ref, TensorType, map_args, tensors_read, writes
from aotc.layers.splits import Parts, Split, even_parts
from aotc.ops.library import ALL_GATHER, ALL_REDUCE


@dataclass
class _Block:
    """A linear layer split by its inputs, and each op before it, by its result, with its operands' splits."""

    last: Linear
    splits: dict[str, Split]
    operands: dict[str, dict[str, Split]] = field(default_factory=dict)


def split_tensors(graph: Graph, ranks: int, vocab_size: int) -> tuple[list[Graph], list[str]]:
    """Each rank's graph, and the modules whose linear layers stay whole."""
    graph = graph.copy()
    split_fused(graph)
    search = _Search(graph, ranks)
    blocks = search.blocks()
    plain = [linear for linear in search.linears if not linear.routing]
    head = next((x for x in reversed(plain) if graph.shape(x.out)[-1] == vocab_size), None)
    if vocab_size < ranks or (head and head.out in search.taken):
        head = None
    graphs = [graph.copy() for _ in range(ranks)]
    for rank, local in enumerate(graphs):
        changes: dict[str, list[Op]] = {}
        for op in graph.ops():
            if base_name(op) == "embedding" and _is_vocabulary(graph, op, vocab_size, ranks):
                changes[writes(op)[0]] = _embedding(
                    local, op, _span(_even(vocab_size, ranks), vocab_size, rank)
                )
        for block in blocks:
            changes |= _apply(graph, local, block, search.makers, rank)
        if head:
            changes[head.out] = _head(local, head, _even(vocab_size, ranks), rank)
        replace_steps(local, changes)
    # A router is small, and every rank needs all of its result.
    handled = search.taken | routers(graph)
    return graphs, [x.module for x in search.linears if x.out not in handled and x is not head]


class _Search:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph, self._ranks, self._users = graph, ranks, graph.users()
        self.makers = {name: op for op in graph.ops() for name in writes(op)}
        self._order = {name: index for index, name in enumerate(self.makers)}
        self.linears = [linear for step in graph.steps if (linear := as_linear(graph, step))]
        self.taken: set[str] = set()

    def blocks(self) -> list[_Block]:
        graph, blocks = self._graph, []
        offered = dict.fromkeys(
            parts
            for op in graph.ops()
            if (layer := layer_of(op))
            for parts in layer.partitions(self._ranks, *example_arguments(graph, op))
        )
        for linear in self.linears:
            for parts in (_even(graph.shape(linear.x)[-1], self._ranks), *offered):
                if block := self._follow(linear, parts):
                    blocks.append(block)
                    self.taken |= {linear.out, *block.operands}
                    break
        return blocks

    def _follow(self, last: Linear, parts: Parts) -> _Block | None:
        graph = self._graph
        block = _Block(last, {last.x: (len(graph.shape(last.x)) - 1, parts)})
        # Latest first, so that every user of a tensor has been seen by the time it is reached.
        waiting = [(-self._order.get(last.x, 0), last.x)]
        while waiting:
            _, name = heapq.heappop(waiting)
            if name in self.taken or name not in self.makers or not self._used_inside(block, name):
                return None
            operands = self._operand_splits(self.makers[name], name, block.splits[name])
            if operands is None:
                return None
            block.operands[name] = operands
            for operand, split in operands.items():
                if not _divides(graph.shape(operand)[split[0]], split[1]):
                    return None
                if operand in graph.weights:
                    continue
                if operand not in block.splits:
                    heapq.heappush(waiting, (-self._order.get(operand, 0), operand))
                if block.splits.setdefault(operand, split) != split:
                    return None
        return block

    def _used_inside(self, block: _Block, name: str) -> bool:
        results = [next(iter(writes(user)), "") for user in self._users[name]]
        return all(out == block.last.out or name in block.operands.get(out, ()) for out in results)

    def _operand_splits(self, op: Op, name: str, split: Split) -> dict[str, Split] | None:
        graph, (dim, parts) = self._graph, split
        if len(op.out) != 1 or not _divides(graph.shape(name)[dim], parts):
            return None
        if as_linear(graph, op):
            return {} if dim == len(graph.shape(name)) - 1 else None
        if layer := layer_of(op):
            splits = layer.split(dim, parts, *example_arguments(graph, op))
            return None if splits is None else _by_tensor(op, splits)
        dims = operand_dims(graph, op, name, dim)
        return None if dims is None else {operand: (d, parts) for operand, d in dims.items()}


def _by_tensor(op: Op, splits: Sequence[Split | None]) -> dict[str, Split] | None:
    """The split of each tensor, given that of each argument. `None` if one tensor is needed in two ways."""
    needed: dict[str, Split | None] = {}
    for arg, split in zip(op.args, splits, strict=True):
        if isinstance(arg, Ref) and needed.setdefault(arg.name, split) != split:
            return None
    return {name: split for name, split in needed.items() if split}


def _even(size: int, ranks: int) -> Parts:
    # Whole vectors keep matrix kernels on their fast paths.
    units = next((size // unit for unit in (64, 8) if size % unit == 0 and size >= unit * ranks * 8), size)
    return even_parts(units, ranks)


def _divides(size: Expr, parts: Parts) -> bool:
    return isinstance(size, int) and all(a < b and (a * size % 1, b * size % 1) == (0, 0) for a, b in parts)


def _span(parts: Parts, size: int, rank: int) -> tuple[int, int]:
    return int(parts[rank][0] * size), int(parts[rank][1] * size)


def _apply(
    whole: Graph, graph: Graph, block: _Block, makers: dict[str, Op], rank: int
) -> dict[str, list[Op]]:
    def span(name: str, split: Split) -> tuple[int, int]:
        return _span(split[1], whole.shape(name)[split[0]], rank)

    changes = {}
    for name, operands in block.operands.items():
        start, stop = span(name, block.splits[name])
        graph.types[name] = resized(whole.types[name], block.splits[name][0], stop - start)
        op = makers[name]
        if linear := as_linear(whole, op):
            op = linear.columns(graph, start, stop).op()
        elif base_name(op) in ("reshape", "expand"):
            op = replace(op, args=(op.args[0], shape_arg(graph.types[name])))
        parts = {
            w: graph.slice_weight(w, s[0], *span(w, s)) for w, s in operands.items() if w in graph.weights
        }
        changes[name] = [_reading(op, parts)]
    last = block.last
    partial = graph.new_name(graph.types[last.out])
    steps = [replace(last.rows(graph, *span(last.x, block.splits[last.x])), out=partial).op()]
    if last.bias:
        total = graph.emit(steps, ALL_REDUCE, (Ref(partial),), graph.types[partial], module=last.module)
        steps.append(Op("aten.add.Tensor", (total, Ref(last.bias)), (last.out,), module=last.module))
    else:
        steps.append(Op(ALL_REDUCE, (Ref(partial),), (last.out,), module=last.module))
    return changes | {last.out: steps}


def _reading(op: Op, others: dict[str, Ref]) -> Op:
    return map_args(op, lambda arg: others.get(arg.name, arg) if isinstance(arg, Ref) else arg)


def _is_vocabulary(graph: Graph, op: Op, vocab_size: int, ranks: int) -> bool:
    table = tensors_read(op)[0]
    return table in graph.weights and graph.shape(table)[0] == vocab_size >= ranks


def _embedding(graph: Graph, op: Op, span: tuple[int, int]) -> list[Op]:
    steps: list[Op] = []
    (table, ids), (start, stop) = map(Ref, tensors_read(op)), span
    indices, rows = graph.types[ids.name], graph.types[writes(op)[0]]
    column = TensorType((*indices.shape, 1), "bool")

    def emit(name: str, type: TensorType, *args: Arg) -> Ref:
        return graph.emit(steps, name, args, type, module=op.module)

    shifted = emit("aten.sub.Tensor", indices, ids, start)
    clamped = emit("aten.clamp.default", indices, shifted, 0, stop - start - 1)
    elsewhere = emit("aten.ne.Tensor", replace(indices, dtype="bool"), shifted, clamped)
    found = emit("aten.embedding.default", rows, graph.slice_weight(table.name, 0, start, stop), clamped)
    mask = emit(RESHAPE, column, elsewhere, shape_arg(column))
    local = emit("aten.masked_fill.Scalar", rows, found, mask, 0)
    return [*steps, Op(ALL_REDUCE, (local,), op.out, module=op.module)]


def _head(graph: Graph, head: Linear, parts: Parts, rank: int) -> list[Op]:
    type, width = graph.types[head.out], graph.shape(head.out)[-1]
    sizes = tuple(int((stop - start) * width) for start, stop in parts)
    local = graph.new_name(resized(type, -1, sizes[rank]))
    steps = [replace(head.columns(graph, *_span(parts, width, rank)), out=local).op()]
    return [*steps, Op(ALL_GATHER, (Ref(local), sizes), (head.out,), module=head.module)]
