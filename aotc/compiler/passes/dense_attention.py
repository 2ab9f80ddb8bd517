"""Arranges a graph so that torch's attention, which is a cut, costs no copies on its way in and out."""

from dataclasses import replace

from aotc.compiler.cut_kinds import VIEW
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated, named_arguments
from aotc.ir.plan import Const, Op, Ref, Step, tensors_read, writes

SDPA = "aten.scaled_dot_product_attention.default"
_VIEWS = {"reshape", "transpose", "permute", "slice"}


def share_masks(graph: Graph) -> None:
    """Makes each boolean mask additive once, and unexpanded. Attention would do it again in every layer."""
    makers = {name: op for op in graph.ops() for name in writes(op)}
    additive: dict[tuple[str, str], Ref] = {}
    steps: list[Step] = []
    for step in graph.steps:
        if isinstance(step, Op) and step.op == SDPA and len(step.args) > 3 and isinstance(step.args[3], Ref):
            mask, dtype = step.args[3].name, graph.types[tensors_read(step)[0]].dtype
            if mask in makers and _only_repeats_queries(graph, makers[mask]):
                mask = tensors_read(makers[mask])[0]
            if graph.types[mask].dtype == "bool":
                if (mask, dtype) not in additive:
                    additive[mask, dtype] = _additive(graph, steps, mask, dtype)
                step = replace(step, args=(*step.args[:3], additive[mask, dtype], *step.args[4:]))
        steps.append(step)
    graph.steps = steps
    graph.prune()


def cut_views(graph: Graph) -> None:
    """Takes the views around each attention out of the pieces, whose inputs and results are contiguous."""
    if any(mutated(op) for op in graph.ops()):
        return
    makers, users = {name: op for op in graph.ops() for name in writes(op)}, graph.users()

    def before(name: str) -> list[Op]:
        op = makers.get(name)
        if op is None or len(users[name]) != 1:
            return []
        # An op of ours that feeds attention is a cut already, and shares the gap with it.
        return [*before(tensors_read(op)[0]), op] if _is_view(op) or op.op.startswith("aotc.") else []

    def after(name: str) -> list[Op]:
        op, *others = users[name]
        return [op, *after(writes(op)[0])] if not others and isinstance(op, Op) and _is_view(op) else []

    gaps = {}
    for op in graph.ops():
        if op.op == SDPA:
            operands = [named_arguments(op)[name].name for name in ("query", "key", "value")]
            views = [view for name in dict.fromkeys(operands) for view in before(name)]
            gaps[op.out] = [*views, op, *after(writes(op)[0])]
    steps: list[Step] = []
    moved = {op.out for gap in gaps.values() for op in gap}
    done: set[tuple[str | None, ...]] = set()
    for step in graph.steps:
        if not isinstance(step, Op) or step.out not in moved:
            steps.append(step)
            continue
        gap = [op for op in gaps.get(step.out, ()) if op.out not in done]
        steps += [replace(op, cut=VIEW) if _is_view(op) else op for op in gap]
        done.update(op.out for op in gap)
    graph.steps = steps


def _is_view(step: Step) -> bool:
    return isinstance(step, Op) and base_name(step) in _VIEWS and len(tensors_read(step)) == 1


def _only_repeats_queries(graph: Graph, op: Op) -> bool:
    if base_name(op) != "expand":
        return False
    before, after = graph.shape(tensors_read(op)[0]), graph.shape(writes(op)[0])
    return len(before) == 4 and (before[0], before[3]) == (after[0], after[3])


def _additive(graph: Graph, steps: list[Step], mask: str, dtype: str) -> Ref:
    type = replace(graph.types[mask], dtype=dtype)
    lowest, options = Const("float", "-inf"), {"dtype": Const("dtype", dtype)}
    closed = graph.emit(steps, "aten.full_like.default", (Ref(mask), lowest), type, kwargs=options)
    return graph.emit(steps, "aten.masked_fill.Scalar", (closed, Ref(mask), 0), type)
