"""Rewrites a mixer so that tensor parallelism can follow its heads, which takes one run of one dimension.

A mixer may keep its queries, keys and values side by side through its convolution, and may fold its heads
into its tokens for its norm. Neither rewrite changes a result.
"""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from aotc.compiler.analysis.axes import operand_dims
from aotc.compiler.graph import Graph, resized
from aotc.compiler.operators import base_name, is_pointwise, named_arguments
from aotc.compiler.passes.linears import as_linear, replace_steps
from aotc.compiler.passes.simplify import RESHAPE, SLICE, shape_arg
from aotc.compiler.passes.stateful import example_arguments, layer_of
from aotc.errors import BuildError
from aotc.ir.expr import evaluate, symbols
from aotc.ir.plan import Op, Ref, Step, leaves, map_args, tensors_read, writes
from aotc.layers.splits import Split


def operand_splits(graph: Graph, op: Op, split: Split) -> dict[str, Split] | None:
    """What `op` needs of each operand for a `split` of its result. It needs the others whole."""
    (dim, parts), out = split, writes(op)[0]
    if as_linear(graph, op):
        return {} if dim == len(graph.shape(out)) - 1 else None
    if layer := layer_of(op):
        splits = layer.split(dim, parts, *example_arguments(graph, op))
        return None if splits is None else _by_tensor(op, splits)
    if op.op == "aten.repeat_interleave.self_int":
        given = named_arguments(op)
        if given["dim"] is not None and given["output_size"] is None:
            return {tensors_read(op)[0]: split}
    dims = operand_dims(graph, op, out, dim)
    return None if dims is None else {operand: (d, parts) for operand, d in dims.items()}


def with_operands(graph: Graph, op: Op, others: dict[str, Ref]) -> Op:
    """`op` reading `others` in place of some operands, and giving the shape that its result now has."""
    if base_name(op) in ("reshape", "expand"):
        op = replace(op, args=(op.args[0], shape_arg(graph.types[writes(op)[0]])))
    return map_args(op, lambda arg: others.get(arg.name, arg) if isinstance(arg, Ref) else arg)


def separate_slices(graph: Graph) -> None:
    """Computes each slice by itself, from the weights on, where a tensor is only ever used in slices."""
    while True:
        slicer = _Slicer(graph)
        changes: dict[str, list[Op]] = {}
        same: dict[str, str] = {}
        for name in list(slicer.makers):
            if found := slicer.apart(name):
                changes |= {old: steps for old, (steps, _) in found.items()}
                same |= {old: new for old, (_, new) in found.items()}
        if not changes:
            return
        graph.steps = [new for step in graph.steps for new in changes.get(_result(step), [step])]
        graph.rename(same)
        graph.prune()


def unfold_heads(graph: Graph) -> None:
    """Makes each `[tokens * heads, size]` that is only normalised and gated a `[tokens, heads, size]`."""
    makers, users = {name: op for op in graph.ops() for name in writes(op)}, graph.users()
    folded = {name for name in makers if name in graph.types and _folded_heads(graph, name)}
    changes = {}
    while folded:
        names, steps = [folded.pop()], []
        for name in names:
            steps += [makers[name], *users[name]]
            near = {each for step in steps for each in (*tensors_read(step), *writes(step))} & folded
            names += near
            folded -= near
        if all(_works_on_rows(graph, step, names) for step in steps):
            for name in names:
                shape = (graph.batch[0], _folded_heads(graph, name), graph.shape(name)[1])
                graph.types[name] = replace(graph.types[name], shape=shape)
                changes[name] = [with_operands(graph, makers[name], {})]
    replace_steps(graph, changes)


class _Slicer:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._users = graph, graph.users()
        self.makers = {name: op for op in graph.ops() for name in writes(op) if name in graph.types}

    def apart(self, name: str) -> dict[str, tuple[list[Op], str]]:
        """For each slice of `name`, the steps that compute it alone and their result, if all have such."""
        found = {}
        spans = [_span(self._graph, user) for user in self._users[name]]
        if len(spans) < 2 or None in spans:
            return {}
        for user, (dim, start, stop) in zip(self._users[name], filter(None, spans), strict=True):
            steps: list[Op] = []
            if not (part := self._part(steps, name, dim, start, stop)):
                return {}
            found[_result(user)] = steps, part
        return found

    def _part(self, steps: list[Op], name: str, dim: int, start: int, stop: int) -> str | None:
        graph, op, size = self._graph, self.makers.get(name), self._graph.shape(name)[dim]
        if name in graph.weights:
            return graph.slice_weight(name, dim, start, stop).name
        if op is None or len(op.out) != 1:
            return None
        if base_name(op) == "cat":
            return _joined_part(graph, op, dim, start, stop)
        parts = ((Fraction(start, size), Fraction(stop, size)),)
        splits = operand_splits(graph, op, (dim, parts))
        if splits is None:
            return None
        others = {}
        for operand, (along, needed) in splits.items():
            is_shared = operand not in graph.weights and len(self._users[operand]) > 1
            if is_shared or needed != parts or graph.shape(operand)[along] != size:
                return None
            if not (part := self._part(steps, operand, along, start, stop)):
                return None
            others[operand] = Ref(part)
        out = graph.new_name(resized(graph.types[name], dim, stop - start))
        if linear := as_linear(graph, op):
            op = linear.columns(graph, start, stop).op()
        steps.append(with_operands(graph, replace(op, out=(out,)), others))
        if name in graph.bases:
            graph.bases[out] = tensors_read(steps[-1])[0]
        return out


def _result(step: Step) -> str:
    return next(iter(writes(step)), "")


def _span(graph: Graph, step: Step) -> tuple[int, int, int] | None:
    """The dimension, start and stop of a plain slice."""
    if not isinstance(step, Op) or step.op != SLICE:
        return None
    given, shape = named_arguments(step), graph.shape(tensors_read(step)[0])
    dim, bounds = given["dim"] % len(shape), (given["start"], given["end"])
    if given["step"] != 1 or not all(isinstance(each, int | None) for each in (*bounds, shape[dim])):
        return None
    start, stop, _ = slice(*bounds).indices(shape[dim])
    return (dim, start, stop) if start < stop else None


def _joined_part(graph: Graph, cat: Op, dim: int, start: int, stop: int) -> str | None:
    """The operand of `cat` that is just this part of its result."""
    whole, at = graph.types[writes(cat)[0]], 0
    if named_arguments(cat)["dim"] % len(whole.shape) != dim:
        return None
    for operand in leaves(cat.args[0]):
        assert isinstance(operand, Ref)
        if at == start and graph.types[operand.name] == resized(whole, dim, stop - start):
            return operand.name
        at += graph.shape(operand)[dim]
    return None


def _by_tensor(op: Op, splits: Sequence[Split | None]) -> dict[str, Split] | None:
    """The split of each tensor, given that of each argument. `None` if one tensor is needed in two ways."""
    if len(splits) != len(op.args):
        raise BuildError(
            f"the split method of {op.op} gives {len(splits)} entries for {len(op.args)} arguments",
            "give one for each argument, with None for one that is needed whole",
        )
    needed: dict[str, Split | None] = {}
    for arg, split in zip(op.args, splits, strict=True):
        if isinstance(arg, Ref) and needed.setdefault(arg.name, split) != split:
            return None
    return {name: split for name, split in needed.items() if split}


def _folded_heads(graph: Graph, name: str) -> int:
    """The rows that a matrix has for each token, if that is several. Otherwise 0."""
    shape = graph.shape(name)
    if len(shape) != 2 or isinstance(shape[0], int | str) or symbols(shape[0]) != list(graph.batch[:1]):
        return 0
    one, many = (evaluate(shape[0], {graph.batch[0]: count}) for count in (1, 1009))
    return int(one) if many == one * 1009 else 0


def _works_on_rows(graph: Graph, step: Step, folded: list[str]) -> bool:
    """Whether `step` does the same if the first dimension of the `folded` tensors becomes two."""
    if not isinstance(step, Op):
        return False
    if step.op == "aten.mean.dim":
        given = named_arguments(step)
        return bool(given["keepdim"]) and list(given["dim"] or ()) == [-1]
    others = [name for name in (*tensors_read(step), *writes(step)) if name not in folded]
    return step.op == RESHAPE or (is_pointwise(step) and all(len(graph.shape(name)) < 2 for name in others))
