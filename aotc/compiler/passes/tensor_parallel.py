"""Tensor parallelism, as a pass on a decoder's graph.

A block is split when a linear layer's input can be followed back, one part of one dimension at a time, to
the outputs of other linear layers. Each rank then computes its part, and an all-reduce adds the results.
Nothing is assumed about a model: a block that cannot be proved to split runs whole on every rank.

A block with a recurrent layer may also add up over that dimension on the way, in a norm or in another linear
layer. Each such sum costs one more all-reduce, which buys a split of the layer's states.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field, replace

from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import base_name, is_pointwise, named_arguments
from aotc.compiler.passes.linears import Linear, as_linear, kept_scheme, replace_steps, routers, split_fused
from aotc.compiler.passes.separate import operand_splits, separate_slices, unfold_heads, with_operands
from aotc.compiler.passes.simplify import RESHAPE, shape_arg
from aotc.compiler.passes.stateful import example_arguments, layer_of
from aotc.ir.expr import Expr
from aotc.ir.plan import Arg, Op, Ref, Step, TensorType, tensors_read, writes
from aotc.layers.recurrent import RecurrentLayer
from aotc.layers.splits import Parts, Split, even_parts
from aotc.ops.library import ALL_GATHER, ALL_REDUCE


@dataclass
class _Block:
    """Linear layers split by their inputs, and each op before them, by its result, with its operands' splits.

    `means` are taken over the split dimension.
    """

    lasts: list[Linear]
    splits: dict[str, Split]
    operands: dict[str, dict[str, Split]] = field(default_factory=dict)
    means: list[Op] = field(default_factory=list)


def split_tensors(graph: Graph, ranks: int, vocab_size: int) -> tuple[list[Graph], list[str]]:
    """Each rank's graph, and the modules whose linear layers stay whole."""
    graph = graph.copy()
    split_fused(graph)
    if any(map(_is_recurrent, graph.ops())):
        separate_slices(graph)
        unfold_heads(graph)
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
            changes |= _apply(graph, local, block, search, rank)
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
        self.order = {name: index for index, name in enumerate(self.makers)}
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
        recurrent = {writes(op)[0] for op in graph.ops() if _is_recurrent(op)}
        # Mixers come first, since a gate's two small layers would make a block that kept its mixer whole.
        for mixers, linear in itertools.product((True, False) if recurrent else (False,), self.linears):
            for parts in (*self._by_groups(linear), _even(graph.shape(linear.x)[-1], self._ranks), *offered):
                block = self._follow(linear, parts, may_sum=mixers)
                if block and (not mixers or recurrent.intersection(block.operands)):
                    blocks.append(block)
                    self.taken |= {*[last.out for last in block.lasts], *block.operands}
                    break
        return blocks

    def _by_groups(self, linear: Linear) -> list[Parts]:
        """Parts of a quantized layer's inputs that cut none of its groups, if they are about even."""
        scheme, size = kept_scheme(self._graph, linear), self._graph.shape(linear.x)[-1]
        unit = math.lcm(scheme.block[1], 64) if scheme else 0
        is_even = unit and size % unit == 0 and size // unit >= 4 * self._ranks
        return [even_parts(size // unit, self._ranks)] if is_even else []

    def _follow(self, last: Linear, parts: Parts, may_sum: bool) -> _Block | None:
        graph = self._graph
        if last.out in self.taken:
            return None
        block = _Block([last], {last.x: (len(graph.shape(last.x)) - 1, parts)})
        # Latest first, so that every user of a tensor has been seen by the time it is reached.
        waiting = [(-self.order.get(last.x, 0), last.x)]
        while waiting:
            _, name = heapq.heappop(waiting)
            if name in self.taken or name not in self.makers:
                return None
            if not all(may_sum and self._add_sum(block, user, name) for user in self._outside(block, name)):
                return None
            op, (dim, parts) = self.makers[name], block.splits[name]
            if len(op.out) != 1 or not _divides(graph.shape(name)[dim], parts):
                return None
            operands = operand_splits(graph, op, (dim, parts))
            if operands is None:
                return None
            block.operands[name] = operands
            for operand, split in operands.items():
                if not _divides(graph.shape(operand)[split[0]], split[1]):
                    return None
                if operand in graph.weights:
                    continue
                if operand not in block.splits:
                    heapq.heappush(waiting, (-self.order.get(operand, 0), operand))
                if block.splits.setdefault(operand, split) != split:
                    return None
        return block

    def _outside(self, block: _Block, name: str) -> list[Step]:
        """The steps that read `name` and do not expect a part of it."""
        lasts = [last.out for last in block.lasts if last.x == name]
        results = [(user, next(iter(writes(user)), "")) for user in self._users[name]]
        return [user for user, out in results if out not in lasts and name not in block.operands.get(out, ())]

    def _add_sum(self, block: _Block, user: Step, name: str) -> bool:
        """Takes `user` into `block`, if all that it does with `name` is add up over the split dimension."""
        graph, split, rank = self._graph, block.splits[name], len(self._graph.shape(name))
        if not isinstance(user, Op) or len(user.out) != 1:
            return False
        out = writes(user)[0]
        if out in block.splits or out in self.taken or split[0] != rank - 1 or _overlap(split[1]):
            return False
        if linear := as_linear(graph, user):
            block.lasts.append(linear)
            return not linear.routing
        if user.op == "aten.mean.dim":
            block.means.append(user)
            dims = [dim % rank for dim in named_arguments(user)["dim"] or ()]
            return dims == [rank - 1] and graph.types[out].dtype == "float32"
        if not is_pointwise(user) or tensors_read(user) != [name]:
            return False
        block.splits[out], block.operands[out] = split, {name: split}
        return all(self._add_sum(block, later, out) for later in self._users[out])


def _is_recurrent(op: Op) -> bool:
    return isinstance(layer_of(op), RecurrentLayer)


def _overlap(parts: Parts) -> bool:
    """Whether ranks share some of a dimension, as they may share a group of heads."""
    return sum(stop - start for start, stop in parts) != 1


def _even(size: int, ranks: int) -> Parts:
    # Whole vectors keep matrix kernels on their fast paths.
    units = next((size // unit for unit in (64, 8) if size % unit == 0 and size >= unit * ranks * 8), size)
    return even_parts(units, ranks)


def _divides(size: Expr, parts: Parts) -> bool:
    return isinstance(size, int) and all(a < b and (a * size % 1, b * size % 1) == (0, 0) for a, b in parts)


def _span(parts: Parts, size: int, rank: int) -> tuple[int, int]:
    return int(parts[rank][0] * size), int(parts[rank][1] * size)


def _apply(whole: Graph, graph: Graph, block: _Block, search: _Search, rank: int) -> dict[str, list[Op]]:
    def span(name: str, split: Split) -> tuple[int, int]:
        return _span(split[1], whole.shape(name)[split[0]], rank)

    changes: dict[str, list[Op]] = {}
    for name, operands in block.operands.items():
        start, stop = span(name, block.splits[name])
        graph.types[name] = resized(whole.types[name], block.splits[name][0], stop - start)
        op = search.makers[name]
        if linear := as_linear(whole, op):
            op = linear.columns(graph, start, stop).op()
        parts = {
            w: graph.slice_weight(w, s[0], *span(w, s)) for w, s in operands.items() if w in graph.weights
        }
        changes[name] = [with_operands(graph, op, parts)]
    for x in dict.fromkeys(last.x for last in block.lasts):
        first, *others = sorted((y for y in block.lasts if y.x == x), key=lambda y: search.order[y.out])
        changes[first.out] = _summed_linears(graph, [first, *others], span(x, block.splits[x]))
        changes |= {other.out: [] for other in others}
    for mean in block.means:
        begin, end = block.splits[tensors_read(mean)[0]][1][rank]
        changes[writes(mean)[0]] = _summed_mean(graph, mean, float(end - begin))
    return changes


def _summed_linears(graph: Graph, linears: list[Linear], span: tuple[int, int]) -> list[Op]:
    """Layers that read the same part of their input, with one all-reduce for them all."""
    partials = [graph.new_name(graph.types[linear.out]) for linear in linears]
    steps = [replace(y.rows(graph, *span), out=name).op() for y, name in zip(linears, partials, strict=True)]
    ends = list(itertools.accumulate((graph.shape(name)[-1] for name in partials), initial=0))
    type, module = resized(graph.types[partials[0]], -1, ends[-1]), linears[0].module
    sums: list[tuple[str, tuple[Arg, ...]]] = [(ALL_REDUCE, (Ref(partials[0]),))]
    if len(linears) > 1:
        joined = graph.emit(steps, "aten.cat.default", (tuple(map(Ref, partials)), -1), type, module=module)
        total = graph.emit(steps, ALL_REDUCE, (joined,), type, module=module)
        sums = [("aten.slice_copy.Tensor", (total, -1, *part)) for part in itertools.pairwise(ends)]
    for linear, (op, args) in zip(linears, sums, strict=True):
        if linear.bias:
            summed = graph.emit(steps, op, args, graph.types[linear.out], module=linear.module)
            op, args = "aten.add.Tensor", (summed, Ref(linear.bias))
        steps.append(Op(op, args, (linear.out,), module=linear.module))
    return steps


def _summed_mean(graph: Graph, mean: Op, share: float) -> list[Op]:
    type = graph.types[writes(mean)[0]]
    local = graph.new_name(type)
    steps = [replace(mean, out=(local,))]
    weighted = graph.emit(steps, "aten.mul.Tensor", (Ref(local), share), type, module=mean.module)
    return [*steps, Op(ALL_REDUCE, (weighted,), mean.out, module=mean.module)]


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
