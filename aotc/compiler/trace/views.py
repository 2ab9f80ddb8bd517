"""Has torch make, from the real tensors, the views that a call returns or reads by strides."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from aotc.compiler.cut_kinds import SHARED
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated, named_arguments
from aotc.compiler.trace.errors import TraceError
from aotc.ir.plan import Branch, Const, Op, Ref, Return, Step, map_args, map_leaves, tensors_read, writes
from aotc.ops.dispatch import find_op

# These give a view or a copy, as the layout of their operand allows.
VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
BY_STRIDES = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}


def remake_views(graph: Graph) -> None:
    """Adds a cut for each view whose memory matters, and makes its readers take that."""
    graph.steps = _Views(graph).remake(graph.steps)


def is_view_or_copy(graph: Graph, op: Op) -> bool:
    """Whether the layout of its operand decides if `op` gives a view or a copy."""
    if base_name(op) != "to":
        return base_name(op) in VIEW_OR_COPY
    given, same = named_arguments(op), graph.types[tensors_read(op)[0]] == graph.types[writes(op)[0]]
    return (
        same
        and not given["copy"]
        and given["memory_format"] not in (None, Const("memory_format", "preserve_format"))
    )


def shared_roots(graph: Graph, end: Return) -> set[str]:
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
            elif isinstance(step, Op) and base_name(step) in BY_STRIDES:
                source = Ref(self._view(tensors_read(step)[0], result, {}))
                step = replace(step, args=(source, *step.args[1:]), cut=SHARED)
            elif isinstance(step, Return):
                step = self._return(step, result)
            result.append(step)
        return result

    def _return(self, end: Return, steps: list[Step]) -> Return:
        shared, made = shared_roots(self._graph, end), dict[str, str]()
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
            steps.append(replace(again, out=tuple(each and made.get(each) for each in op.out), cut=SHARED))
        return made[name]

    def _dense(self, name: str, steps: list[Step]) -> str:
        """`name`, made contiguous if it may come as a view of a cut's result."""
        graph, op = self._graph, self._makers.get(name)
        if op is None or not (name in graph.bases or is_view_or_copy(graph, op)):
            return name
        dense = graph.emit(steps, "aten.contiguous.default", (Ref(name),), graph.types[name], cut=SHARED)
        graph.bases[dense.name] = name
        return dense.name
