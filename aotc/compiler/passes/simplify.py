"""Rewrites a graph into fewer kinds of op, so that passes have fewer cases and equal pieces look equal."""

from collections.abc import Sequence
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, functional_twin, is_idle_dropout, mutated, named_arguments
from aotc.ir.plan import Arg, Branch, Op, Ref, Step, Sym, TensorType, reads, walk, writes

RESHAPE = "aten.reshape.default"
SLICE = "aten.slice.Tensor"
RESHAPES = {
    "view", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze",
    "unsqueeze",
}  # fmt: skip
_IDENTITIES = {
    "alias",
    "detach",
    "contiguous",
    "clone",
    "to",
    "type_as",
    "lift_fresh_copy",
    "expand",
    "slice",
}
# Out of place these give a bool or widen an integer, and in place they keep the dtype.
_PREDICATES = {
    "eq_", "ne_", "lt_", "le_", "gt_", "ge_", "less_", "less_equal_", "greater_", "greater_equal_",
    "not_equal_", "logical_and_", "logical_or_", "logical_xor_", "logical_not_",
}  # fmt: skip
_SCANS = {"cumsum_", "cumprod_"}
SPLITS = {"split", "split_with_sizes", "chunk"}


def simplify(graph: Graph) -> None:
    """Removes dead ops, and in-place ops where nothing can tell. If none is left, normalises the rest."""
    out_of_place(graph)
    graph.prune()
    if not any(mutated(op) for op in graph.ops()):
        same: dict[str, str] = {}
        graph.steps = _normalise(graph, graph.steps, same)
        graph.rename(same)
        graph.prune()


def out_of_place(graph: Graph) -> None:
    """Replaces each in-place op by one that makes a new tensor, if nothing can tell."""
    graph.steps = _out_of_place(graph, graph.steps)


def shape_arg(type: TensorType) -> tuple[Arg, ...]:
    """The shape of `type` as an operator's argument."""
    return tuple(size if isinstance(size, int) else Sym(size) for size in type.shape)


def _out_of_place(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    result: list[Step] = []
    for index, step in enumerate(steps):
        if isinstance(step, Branch):
            sides = [tuple(_out_of_place(graph, side)) for side in (step.then, step.otherwise)]
            step = Branch(step.condition, *sides)
        elif isinstance(step, Op) and (twin := _functional_twin(graph, step)):
            root, later = graph.root(mutated(step)[0]), tuple(steps[index + 1 :])
            made_later = {*writes(step), *[name for inner in walk(later) for name in writes(inner)]}
            seen = any(graph.root(n) == root and n not in made_later for inner in later for n in reads(inner))
            if not seen and not graph.is_outside(root):
                step = replace(step, op=twin)
                del graph.bases[writes(step)[0]]
        result.append(step)
    return result


def _functional_twin(graph: Graph, op: Op) -> str | None:
    name = base_name(op)
    if not name.endswith("_") or len(writes(op)) != 1 or [Ref(n) for n in mutated(op)] != [op.args[0]]:
        return None
    twin = functional_twin(op)
    if twin is None:
        return None
    if name == "scatter_":  # its index does not change the result's dtype
        return twin
    dtype = graph.types[mutated(op)[0]].dtype
    if (name in _PREDICATES and dtype != "bool") or (name in _SCANS and "float" not in dtype):
        return None
    # In place, the result keeps the first operand's dtype. Out of place, another operand could widen it.
    dtypes = {graph.types[name].dtype for name in reads(op) if name in graph.types} - {"bool"}
    return twin if dtypes <= {dtype} else None


def _normalise(graph: Graph, steps: Sequence[Step], same: dict[str, str]) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            sides = [tuple(_normalise(graph, side, same)) for side in (step.then, step.otherwise)]
            result.append(Branch(step.condition, *sides))
        elif isinstance(step, Op) and step.args and isinstance(step.args[0], Ref) and not step.cut:
            result += _normal_form(graph, step, step.args[0].name, same)
        else:
            result.append(step)
    return result


def _normal_form(graph: Graph, op: Op, source: str, same: dict[str, str]) -> list[Op]:
    name, out = base_name(op), writes(op)
    if name in SPLITS:
        return _as_slices(graph, op, source)
    if len(out) != 1 or out[0] not in graph.types:
        return [op]
    before, after = graph.types[source], graph.types[out[0]]
    copies = out[0] not in graph.bases and name in ("clone", "to")
    if before == after and not copies and (name in _IDENTITIES | RESHAPES or is_idle_dropout(op)):
        same[out[0]] = source
        return []
    if name in RESHAPES and before.dtype == after.dtype:
        return [Op(RESHAPE, (Ref(source), shape_arg(after)), op.out, module=op.module)]
    return [op]


def _as_slices(graph: Graph, op: Op, source: str) -> list[Op]:
    dim = named_arguments(op)["dim"] % len(graph.shape(source))
    sizes = [graph.shape(name)[dim] for name in op.out]
    if not all(isinstance(size, int) for size in sizes):
        return [op]
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [
        Op(SLICE, (Ref(source), dim, start, start + size), (name,), module=op.module)
        for name, start, size in zip(op.out, starts, sizes, strict=True)
    ]
