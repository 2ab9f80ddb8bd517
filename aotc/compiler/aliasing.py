"""Makes the tensors of a traced call share memory as eager's do, wherever the sharing can be seen.

A piece takes and returns contiguous tensors that share no memory. So a view that reaches the caller beside
its base, or that reads memory by strides, is made again by torch, from the real base in eager's layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from aotc.bundle.plan import (
    Arg,
    Branch,
    Const,
    Op,
    Ref,
    Return,
    Step,
    map_args,
    map_leaves,
    tensors_read,
    walk,
    writes,
)
from aotc.compiler.cuts import DATA_SIZE, SHARED
from aotc.compiler.dynamo import TraceError
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated, named_arguments
from aotc.compiler.simplify import out_of_place
from aotc.ops.dispatch import find_op

# These give a view or a copy, as the layout of their operand allows.
_VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_BY_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
_NEED_LAYOUT = {"view", "view_as", "_unsafe_view", "view_as_complex"} | _VIEW_OR_COPY | _BY_STRIDES
# The layout of their results owes nothing to that of their operands.
_OWN_LAYOUT = {"linear", "mm", "bmm", "addmm", "baddbmm", "embedding", "layer_norm", "contiguous"}
_OUTSIDE = "outside"
_CLONE, _PERMUTE = "aten.clone.default", "aten.permute.default"


def share_as_eager(graph: Graph) -> None:
    """Edits `graph` so that its writes and results alias as eager's do, and adds what that assumes."""
    _settle_views_or_copies(graph)
    out_of_place(graph)
    _restore_layouts(graph)
    graph.steps = _Views(graph).remake(graph.steps)


def _settle_views_or_copies(graph: Graph) -> None:
    """Deals with each op that may give a view or a copy, if the difference can be seen."""
    unsure = [op for op in graph.ops() if _is_view_or_copy(graph, op)]
    links = graph.bases | {writes(op)[0]: tensors_read(op)[0] for op in unsure}
    # The steps that touch each memory. The caller's tensors and the module's may all be one.
    users: dict[str, list[Step]] = defaultdict(list)
    for step in walk(tuple(graph.steps)):
        touched = {_memory(graph, name, links) for name in tensors_read(step)}
        for memory in touched | {_OUTSIDE} if isinstance(step, Return) else touched:
            users[memory].append(step)
    seen = [
        op for op in unsure if _can_be_seen(graph, op, users[_memory(graph, writes(op)[0], links)], links)
    ]
    changes: dict[str, list[Op]] = {}
    for op in seen:
        (name,), source = writes(op), tensors_read(op)[0]
        if _memory(graph, name, links) == _OUTSIDE:
            # Taken for a view, so that torch runs it on the caller's own tensor.
            graph.bases[name] = source
            continue
        _assume_layout(graph, source)
        if name not in graph.bases:
            either = graph.new_name(graph.types[name])
            changes[name] = [replace(op, out=(either,)), Op(_CLONE, (Ref(either),), op.out, module=op.module)]
    graph.steps = _replaced(graph.steps, changes)


def _is_view_or_copy(graph: Graph, op: Op) -> bool:
    if base_name(op) != "to":
        return base_name(op) in _VIEW_OR_COPY
    given, same = named_arguments(op), graph.types[tensors_read(op)[0]] == graph.types[writes(op)[0]]
    return (
        same
        and not given["copy"]
        and given["memory_format"] not in (None, Const("memory_format", "preserve_format"))
    )


def _can_be_seen(graph: Graph, op: Op, users: Sequence[Step], links: Mapping[str, str]) -> bool:
    """Whether a later step, or the caller, can tell if the result of `op` shares memory with its source."""
    (result,) = writes(op)
    memory = _memory(graph, result, links)

    def sides(names: Iterable[str]) -> set[str]:
        related = [name for name in names if _memory(graph, name, links) == memory]
        return {"result" if result in _lineage(name, links) else "source" for name in related}

    written: set[str] = set()
    for step in users[users.index(op) + 1 :]:
        read = sides(tensors_read(step))
        if isinstance(step, Op):
            written |= sides(mutated(step))
            if base_name(step) in _BY_STRIDES and "result" in read:
                return True
        elif memory == _OUTSIDE:
            read.add("source")
        # After a return, the caller may write to all that it holds.
        changed = written if isinstance(step, Op) else written | read
        if ("result" in changed and "source" in read) or ("source" in changed and "result" in read):
            return True
    return False


def _assume_layout(graph: Graph, name: str) -> None:
    """Assumes what gives `name` the layout that it had in the trace."""
    sources = {name}
    for op in reversed(list(graph.ops())):
        if sources.intersection(writes(op)) and base_name(op) not in _OWN_LAYOUT:
            sources.update(tensors_read(op))
    graph.assumptions |= graph.layouts_as_traced(filter(graph.is_outside, sources))


def _restore_layouts(graph: Graph) -> None:
    """Gives a tensor eager's layout, if views that need it are written to, returned or read by strides."""
    ops = list(graph.ops())
    by_strides = {graph.root(tensors_read(op)[0]) for op in ops if base_name(op) in _BY_STRIDES}
    written = {graph.root(name) for op in ops for name in mutated(op)}
    shared = {
        root for end in walk(tuple(graph.steps)) if isinstance(end, Return) for root in _shared(graph, end)
    }
    viewed = {
        graph.root(writes(op)[0])
        for op in ops
        if base_name(op) in _NEED_LAYOUT and writes(op)[0] in graph.bases
    }
    for root in by_strides:
        if not graph.is_outside(root):
            _assume_layout(graph, root)
    roots = by_strides | (viewed & (written | shared))
    changes = {
        writes(op)[0]: _in_traced_layout(graph, op, roots)
        for op in ops
        if roots.intersection(writes(op)) and op.reason != DATA_SIZE
    }
    graph.steps = _replaced(graph.steps, changes)


def _in_traced_layout(graph: Graph, op: Op, roots: set[str]) -> list[Op]:
    """`op`, then steps that give the traced layout to each of `roots` among its results."""
    loose = {name: graph.new_name(graph.types[name]) for name in writes(op) if name in roots}
    steps = [replace(op, out=tuple(name and loose.get(name, name) for name in op.out))]
    contiguous: dict[str, Arg] = {"memory_format": Const("memory_format", "contiguous_format")}
    for name, source in loose.items():
        order, type = graph.orders.get(name), graph.types[name]
        if order is None:
            steps.append(Op(_CLONE, (Ref(source),), (name,), contiguous, module=op.module))
            continue
        permuted = replace(type, shape=tuple(type.shape[dim] for dim in order))
        turned = graph.emit(steps, _PERMUTE, (Ref(source), order), permuted, module=op.module)
        dense = graph.emit(steps, _CLONE, (turned,), permuted, kwargs=contiguous, module=op.module)
        steps.append(
            Op(_PERMUTE, (dense, tuple(map(order.index, range(len(order))))), (name,), module=op.module)
        )
        graph.bases |= {turned.name: source, name: dense.name}
    return steps


def _shared(graph: Graph, end: Return) -> set[str]:
    """The tensors whose memory the caller reaches in more than one way once `end` has returned."""
    roots = [graph.root(name) for name in tensors_read(end)]
    return {root for root in roots if graph.is_outside(root) or roots.count(root) > 1}


class _Views:
    """Repeats views as cuts. The first making of each stays, for the pieces that read it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._makers = {name: op for op in graph.ops() for name in writes(op)}
        written = [(op, graph.root(name)) for op in graph.ops() for name in mutated(op)]
        self._writes_outside = any(graph.is_outside(root) for _, root in written)
        self._reshaped = {root for op, root in written if torch.Tag.inplace_view in find_op(op.op).tags}

    def remake(self, steps: Sequence[Step]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                step = Branch(
                    step.condition, tuple(self.remake(step.then)), tuple(self.remake(step.otherwise))
                )
            elif isinstance(step, Op) and base_name(step) in _BY_STRIDES:
                source = Ref(self._view(tensors_read(step)[0], result, {}))
                step = replace(step, args=(source, *step.args[1:]), reason=SHARED)
            elif isinstance(step, Return):
                step = self._return(step, result)
            result.append(step)
        return result

    def _return(self, end: Return, steps: list[Step]) -> Return:
        shared, made = _shared(self._graph, end), dict[str, str]()
        results = {
            name: self._view(name, steps, made)
            if self._graph.root(name) in shared
            else self._dense(name, steps)
            for name in tensors_read(end)
        }
        return Return(
            map_leaves(end.value, lambda arg: Ref(results[arg.name]) if isinstance(arg, Ref) else arg)
        )

    def _view(self, name: str, steps: list[Step], made: dict[str, str]) -> str:
        """Appends to `steps` the cuts that make `name` from the tensor that owns its memory."""
        graph = self._graph
        if graph.root(name) in self._reshaped:
            raise TraceError("it changes in place the shape of a tensor whose views it returns or restrides")
        # `pin_mutations` leaves these to torch where they stand.
        if self._writes_outside and graph.is_outside(graph.root(name)):
            return name
        if name in made:
            return made[name]
        if name not in graph.bases:
            made[name] = self._dense(name, steps)
        elif mutated(op := self._makers[name]):
            made[name] = self._view(graph.bases[name], steps, made)
        else:
            views = [each for each in writes(op) if each in graph.bases]
            bases = {graph.bases[each]: self._view(graph.bases[each], steps, made) for each in views}
            made |= {each: graph.new_name(graph.types[each]) for each in views}
            graph.bases |= {made[each]: bases[graph.bases[each]] for each in views}
            again = map_args(
                op, lambda arg: Ref(bases.get(arg.name, arg.name)) if isinstance(arg, Ref) else arg
            )
            steps.append(replace(again, out=tuple(each and made.get(each) for each in op.out), reason=SHARED))
        return made[name]

    def _dense(self, name: str, steps: list[Step]) -> str:
        """`name`, made contiguous if it may come as a view of a cut's result."""
        graph, op = self._graph, self._makers.get(name)
        if op is None or not (name in graph.bases or _is_view_or_copy(graph, op)):
            return name
        dense = graph.emit(steps, "aten.contiguous.default", (Ref(name),), graph.types[name], reason=SHARED)
        graph.bases[dense.name] = name
        return dense.name


def _memory(graph: Graph, name: str, links: Mapping[str, str]) -> str:
    root = _lineage(name, links)[-1]
    return _OUTSIDE if graph.is_outside(root) else root


def _lineage(name: str, links: Mapping[str, str]) -> list[str]:
    """`name`, the tensor that it is a view of, and so on."""
    line = [name]
    while line[-1] in links:
        line.append(links[line[-1]])
    return line


def _replaced(steps: Sequence[Step], changes: Mapping[str, list[Op]]) -> list[Step]:
    """`steps`, with others in the place of each op whose first result is a key of `changes`."""
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            sides = [tuple(_replaced(side, changes)) for side in (step.then, step.otherwise)]
            step = Branch(step.condition, *sides)
        result += changes.get(next(iter(writes(step)), ""), [step])
    return result
