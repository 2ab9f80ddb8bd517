"""Makes the tensors of a traced call share memory as eager's do, wherever the sharing can be seen.

A piece takes and returns contiguous tensors that share no memory. So a view that reaches the caller beside
its base, or that reads memory by strides, is made again by torch, from the real base in eager's layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from aotc.compiler.cut_kinds import DATA_SIZE
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, mutated
from aotc.compiler.passes.simplify import out_of_place
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.views import BY_STRIDES, VIEW_OR_COPY, is_view_or_copy, remake_views, shared_roots
from aotc.ir.plan import Arg, Branch, Const, Op, Ref, Return, Step, tensors_read, walk, writes

_NEED_LAYOUT = {"view", "view_as", "_unsafe_view", "view_as_complex"} | VIEW_OR_COPY | BY_STRIDES
# The layout of their results owes nothing to that of their operands.
_OWN_LAYOUT = {"linear", "mm", "bmm", "addmm", "baddbmm", "embedding", "layer_norm", "contiguous"}
_SET_MEMORY = {"set_", "shallow_copy_data_"}
_OUTSIDE = "outside"
_CLONE, _PERMUTE = "aten.clone.default", "aten.permute.default"


def share_as_eager(graph: Graph) -> None:
    """Edits `graph` so that its writes and results alias as eager's do, and adds what that assumes."""
    _refuse_new_memory(graph)
    _settle_views_or_copies(graph)
    out_of_place(graph)
    _restore_layouts(graph)
    remake_views(graph)


def _refuse_new_memory(graph: Graph) -> None:
    """Raises at `weight.data = other`, which a plan would do to its own handle on the weight."""
    # Other names of a whole tensor, so that `weight.data *= 2` is seen to set the memory that it has.
    wholes: dict[str, str] = {}
    for op in graph.ops():
        read = [wholes.get(name, name) for name in tensors_read(op)]
        if base_name(op) in _SET_MEMORY and graph.is_outside(read[0]) and set(read) != {read[0]}:
            raise TraceError("it gives a weight or an argument other memory, as assigning to .data does")
        if base_name(op) == "detach" or mutated(op):
            wholes |= dict.fromkeys(writes(op)[:1], read[0])


def _settle_views_or_copies(graph: Graph) -> None:
    """Deals with each op that may give a view or a copy, if the difference can be seen."""
    unsure = [op for op in graph.ops() if is_view_or_copy(graph, op)]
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
            if base_name(step) in BY_STRIDES and "result" in read:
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
    sources, graph.follows_layout = {name}, True
    for op in reversed(list(graph.ops())):
        if sources.intersection(writes(op)) and base_name(op) not in _OWN_LAYOUT:
            sources.update(tensors_read(op))
    graph.assumptions |= graph.layouts_as_traced(filter(graph.is_outside, sources))


def _restore_layouts(graph: Graph) -> None:
    """Gives a tensor eager's layout, if views that need it are written to, returned or read by strides."""
    ops = list(graph.ops())
    by_strides = {graph.root(tensors_read(op)[0]) for op in ops if base_name(op) in BY_STRIDES}
    written = {graph.root(name) for op in ops for name in mutated(op)}
    shared = {
        root
        for end in walk(tuple(graph.steps))
        if isinstance(end, Return)
        for root in shared_roots(graph, end)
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
        if roots.intersection(writes(op)) and op.cut != DATA_SIZE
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
