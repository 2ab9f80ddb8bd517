"""Finds a graph's linear layers, and splits or joins them along their outputs."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import named_arguments
from aotc.compiler.passes.simplify import RESHAPE, SLICE, shape_arg
from aotc.ir.plan import Arg, Op, Ref, Step, leaves, tensors_read, writes
from aotc.ir.specs.packing import Scheme
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR, REPACK

LINEAR = "aten.linear.default"
_CAT = "aten.cat.default"
_ADDMM = "aten.addmm.default"


@dataclass(frozen=True)
class Linear:
    """`x` times a weight, plus a bias. A `transposed` weight is `[in, out]`, as gpt2 keeps it.

    A layer of experts has one more dimension in front of its weight. Its `routing` is each token's experts,
    then their shares of the result if they are added up.
    """

    x: str
    weight: str
    bias: str | None
    out: str
    transposed: bool
    module: str
    routing: tuple[str, ...] = ()

    @property
    def _output_dim(self) -> int:
        return (1 if self.routing else 0) + (1 if self.transposed else 0)

    @property
    def _input_dim(self) -> int:
        return (1 if self.routing else 0) + (0 if self.transposed else 1)

    def op(self) -> Op:
        """The step that computes it."""
        x, weight, bias = Ref(self.x), Ref(self.weight), Ref(self.bias) if self.bias else None
        if self.routing:
            ids, shares = [*map(Ref, self.routing), None][:2]
            args = (x, (weight,), None, ids, shares, self.transposed)
            return Op(EXPERT_LINEAR, args, (self.out,), module=self.module)
        if not self.transposed:
            return Op(LINEAR, (x, weight, bias), (self.out,), module=self.module)
        if bias is None:
            return Op("aten.mm.default", (x, weight), (self.out,), module=self.module)
        return Op(_ADDMM, (bias, x, weight), (self.out,), module=self.module)

    def columns(self, graph: Graph, start: int, stop: int) -> "Linear":
        """This layer with only some of its outputs."""
        weight = graph.slice_weight(self.weight, self._output_dim, start, stop).name
        return replace(
            self, weight=weight, bias=self.bias and graph.slice_weight(self.bias, 0, start, stop).name
        )

    def rows(self, graph: Graph, start: int, stop: int) -> "Linear":
        """This layer with only some of its inputs, and no bias."""
        weight = graph.slice_weight(self.weight, self._input_dim, start, stop).name
        return replace(self, weight=weight, bias=None)


@dataclass(frozen=True)
class Joined:
    """A layer that gives the outputs of its `parts` side by side. A `fixed` one keeps its weight as it is."""

    linear: Linear
    parts: tuple[Linear, ...]
    fixed: bool = False


def as_linear(graph: Graph, step: Step) -> Linear | None:
    """`step` as a linear layer, if it is one whose weight and bias come straight from the checkpoint."""
    if isinstance(step, Op) and step.op == EXPERT_LINEAR:
        return _as_experts(graph, step)
    if not isinstance(step, Op) or step.op not in (LINEAR, _ADDMM, "aten.mm.default") or step.kwargs:
        return None
    names = [arg.name for arg in step.args if isinstance(arg, Ref)]
    x, weight, *others = (*names[1:], names[0]) if step.op == _ADDMM else names
    bias = others[0] if others else None
    if weight not in graph.weights or len(graph.shape(weight)) != 2:
        return None
    out = writes(step)[0]
    if bias and (bias not in graph.weights or graph.shape(bias) != graph.shape(out)[-1:]):
        return None
    return Linear(x, weight, bias, out, step.op != LINEAR, step.module)


def _as_experts(graph: Graph, op: Op) -> Linear | None:
    x, weight, *routing = [leaf.name for leaf in leaves(op.args) if isinstance(leaf, Ref)]
    linear = Linear(x, weight, None, writes(op)[0], bool(op.args[-1]), op.module, tuple(routing))
    return linear if weight in graph.weights else None


def kept_scheme(graph: Graph, linear: Linear) -> Scheme | None:
    """How the checkpoint has quantized this layer's weight, if it can stay so."""
    packing = graph.weights[linear.weight].packing
    if packing is None or len(packing.schemes) > 1 or packing.transposed != linear.transposed:
        return None
    scheme = packing.schemes[0]
    return None if scheme is None or scheme.optional else scheme


def split_fused(graph: Graph, wanted: Callable[[Linear], bool] = lambda linear: True) -> None:
    """Makes separate layers of one whose result is only ever used in slices, such as a fused q, k and v."""
    users, changes = graph.users(), {}
    for step in graph.steps:
        linear = as_linear(graph, step)
        if linear is None or not wanted(linear):
            continue
        whole, width = linear.out, graph.shape(linear.out)[-1]
        while len(users[whole]) == 1 and _is(users[whole][0], RESHAPE):
            whole = writes(users[whole][0])[0]
        spans = [_last_dim_span(graph, user) for user in users[whole]]
        if graph.shape(whole)[-1] != width or len(spans) < 2 or None in spans:
            continue
        for user, span in zip(users[whole], filter(None, spans), strict=True):
            name = writes(user)[0]
            part = graph.new_name(resized(graph.types[linear.out], -1, span[1] - span[0]))
            changes[name] = [
                replace(linear.columns(graph, *span), out=part).op(),
                Op(RESHAPE, (Ref(part), shape_arg(graph.types[name])), (name,), module=linear.module),
            ]
            graph.bases[name] = part
    replace_steps(graph, changes)


def join_linears(graph: Graph) -> list[Joined]:
    """Makes one layer of those that read the same input, and makes every weight `[out, in]`, at load."""

    def is_reordered(linear: Linear) -> bool:
        scheme = kept_scheme(graph, linear)
        return scheme is not None and scheme.reordered

    # Each stored matrix may have its inputs in an order of its own.
    if any(weight.packing for weight in graph.weights.values()):
        split_fused(graph, lambda linear: bool(linear.routing) and is_reordered(linear))
    users, choosing, groups, layers = graph.users(), routers(graph), defaultdict(list), []
    for step in graph.steps:
        linear = as_linear(graph, step)
        # A weight that is used elsewhere too, or tied to another, would be held twice.
        is_shared = linear and (len(users[linear.weight]) > 1 or graph.weights[linear.weight].tied)
        if linear and (is_shared or linear.out in choosing):
            layers.append(Joined(linear, (linear,), fixed=True))
        elif linear:
            stored = linear.out if is_reordered(linear) else kept_scheme(graph, linear)
            groups[linear.x, linear.bias is None, linear.routing, stored].append(linear)
    changes: dict[str, list[Op]] = {}
    for group in groups.values():
        first, dim = group[0], len(graph.shape(group[0].weight)) - 2
        weight = _joined(graph, [_upright(graph, linear) for linear in group], dim)
        bias = _joined(graph, [linear.bias for linear in group if linear.bias], 0) if first.bias else None
        out, start = first.out, 0
        if len(group) > 1:
            out = graph.new_name(resized(graph.types[first.out], -1, graph.shape(weight)[dim]))
            for linear in group:
                stop = start + graph.shape(linear.out)[-1]
                part = Op(SLICE, (Ref(out), -1, start, stop), (linear.out,), module=linear.module)
                changes[linear.out], graph.bases[linear.out], start = [part], out, stop
        whole = replace(first, weight=weight, bias=bias, out=out, transposed=False)
        changes.setdefault(first.out, []).insert(0, whole.op())
        layers.append(Joined(whole, tuple(group)))
    replace_steps(graph, changes)
    return layers


def unjoin_linears(graph: Graph) -> None:
    """Undoes each join that no other pass has built on, so that its weights can stay mapped."""
    users, changes = graph.users(), {}
    joins = {op.out[0]: op for op in graph.setup if op.op == _CAT and op.args[1] == 0}
    joins |= {op.out[0]: op for op in graph.setup if op.op == REPACK and len(tensors_read(op)) > 1}
    for op in graph.ops():
        if op.op not in (LINEAR, QUANTIZED_LINEAR):
            continue
        # A packed weight is known by its first tensor, and a bias is the last argument of either operator.
        weight, *bias = [x.name for x in (next(leaves(op.args[1])), *op.args[2:]) if isinstance(x, Ref)]
        if not all(name in joins for name in (weight, *bias)):
            continue
        parts = list(zip(*[leaves(joins[name].args[0]) for name in (weight, *bias)], strict=True))
        ends = list(itertools.accumulate((graph.shape(part[0])[0] for part in parts), initial=0))
        by_span = dict(zip(itertools.pairwise(ends), parts, strict=True))
        readers = users[writes(op)[0]]
        parts_read = [by_span.get(_last_dim_span(graph, reader) or (0, 0)) for reader in readers]
        if all(parts_read):
            for reader, part in zip(readers, filter(None, parts_read), strict=True):
                name = writes(reader)[0]
                args = _packed_alone(graph, joins[weight], *part) if op.op == QUANTIZED_LINEAR else part
                module = getattr(reader, "module", "")
                changes[name] = [Op(op.op, (op.args[0], *args), (name,), module=module)]
                del graph.bases[name]
    replace_steps(graph, changes)


def _packed_alone(graph: Graph, join: Op, weight: Arg, bias: Arg = None) -> tuple[Arg, ...]:
    """Repacks one of the weights of `join` by itself, and gives a layer's arguments after its input."""
    rows = graph.shape(weight)[0]
    names = tuple(graph.new_name(resized(graph.types[name], 0, rows)) for name in writes(join))
    graph.setup.append(replace(join, args=((weight,), join.args[1]), out=names))
    return tuple(map(Ref, names)), join.args[1], bias


def routers(graph: Graph) -> set[str]:
    """The results of the layers that choose experts, where a small error changes the choice."""
    wanted, found = set(), set()
    for op in reversed(list(graph.ops())):
        linear = as_linear(graph, op)
        if linear and linear.routing:
            wanted.add(linear.routing[0])
        elif linear and linear.out in wanted:
            found.add(linear.out)
        elif wanted.intersection(writes(op)):
            wanted.update(tensors_read(op))
    return found


def replace_steps(graph: Graph, changes: dict[str, list[Op]]) -> None:
    """Puts other ops in the place of those whose first result is a key of `changes`."""
    graph.steps = [new for step in graph.steps for new in changes.get(next(iter(writes(step)), ""), [step])]
    graph.prune()


def _is(step: Step, op: str) -> bool:
    return isinstance(step, Op) and step.op == op


def _last_dim_span(graph: Graph, step: Step) -> tuple[int, int] | None:
    if not isinstance(step, Op) or step.op != SLICE:
        return None
    given, shape = named_arguments(step), graph.shape(tensors_read(step)[0])
    plain = all(given[bound] is None or isinstance(given[bound], int) for bound in ("start", "end"))
    if not plain or given["step"] != 1 or given["dim"] % len(shape) != len(shape) - 1:
        return None
    start, stop, _ = slice(given["start"], given["end"]).indices(shape[-1])
    return start, stop


def _upright(graph: Graph, linear: Linear) -> str:
    if not linear.transposed:
        return linear.weight
    *experts, inputs, outputs = graph.shape(linear.weight)
    type = replace(graph.types[linear.weight], shape=(*experts, outputs, inputs))
    return graph.emit(graph.setup, "aten.transpose.int", (Ref(linear.weight), -1, -2), type).name


def _joined(graph: Graph, names: list[str], dim: int) -> str:
    if len(names) == 1:
        return names[0]
    type = resized(graph.types[names[0]], dim, sum(graph.shape(name)[dim] for name in names))
    return graph.emit(graph.setup, _CAT, (tuple(map(Ref, names)), dim), type).name
