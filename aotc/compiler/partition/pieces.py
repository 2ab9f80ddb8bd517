"""Cuts a graph into pieces, in a form in which equal pieces have equal hashes."""

from collections.abc import Sequence
from dataclasses import replace

from aotc.compiler.cut_kinds import HOST_VALUE, IN_PLACE, SHARED, SIZE, VIEW
from aotc.compiler.graph import Graph
from aotc.compiler.operators import mutated
from aotc.compiler.partition.blocks import split_at_blocks
from aotc.compiler.partition.cuts import mark_cuts
from aotc.compiler.partition.layouts import Layouts
from aotc.compiler.partition.schedule import pin_mutations, runs
from aotc.compiler.partition.sizes import in_own_symbols, own_sizes, with_sizes
from aotc.compiler.passes.simplify import RESHAPE
from aotc.ir import codec
from aotc.ir.expr import Expr, symbols
from aotc.ir.plan import (
    Arg,
    Branch,
    Call,
    Const,
    Op,
    Piece,
    Ref,
    Step,
    Sym,
    TensorType,
    Variant,
    map_args,
    operands,
    reads,
    symbols_read,
    tensors_read,
    writes,
)
from aotc.ops.library import SCALAR_TENSOR
from aotc.recipes.recipe import Recipe


def partition(graph: Graph, recipe: Recipe, pieces: dict[str, Piece]) -> Variant:
    """The variant that runs `graph`. Its pieces are added to `pieces`, by hash."""
    graph = graph.copy()
    mark_cuts(graph, recipe)
    pin_mutations(graph)
    steps = _partition(graph, graph.steps, pieces, Layouts(graph))
    assumptions = tuple(sorted(graph.assumptions, key=repr))
    fixed = graph.fixed if recipe.level > 1 else None
    return Variant(
        graph.arguments, graph.inputs, graph.guards, steps, graph.batch, assumptions, fixed, graph.has_gaps
    )


def _partition(
    graph: Graph, steps: Sequence[Step], pieces: dict[str, Piece], layouts: Layouts
) -> tuple[Step, ...]:
    end = steps[-1]
    needed = set(reads(end))
    result: list[Sequence[Op | Call]] = []
    if isinstance(end, Branch):
        sides = [_partition(graph, side, pieces, layouts) for side in (end.then, end.otherwise)]
        end = Branch(end.condition, *sides)
    parts = [_cut_if_views(graph, [_any_layout(op) for op in run]) for run in runs(graph, steps)]
    # The known families are cut at every layer already, and their cuts take contiguous tensors.
    if not graph.checked:
        parts = layouts.keep(split_at_blocks(graph, parts), steps[-1])
    for run in reversed(parts):
        result.append(run if run[0].cut else _call(graph, run, needed, pieces))
        needed.update(name for op in run for name in reads(op))
    return (*[_with_replayable(graph, step) for run in reversed(result) for step in run], end)


def _cut_if_views(graph: Graph, run: list[Op]) -> list[Op]:
    only_views = all(name in graph.bases and not mutated(op) for op in run for name in writes(op))
    return [replace(op, cut=VIEW) for op in run] if only_views and not run[0].cut else run


def _with_replayable(graph: Graph, step: Op | Call) -> Step:
    if any(isinstance(arg, Const) and arg.kind == "cache" for arg in graph.arguments.values()):
        # Half a layer has so few kernels that they launch faster than a graph and the copies around it.
        return step
    if isinstance(step, Op) and step.op == SCALAR_TENSOR and step.cut == HOST_VALUE:
        return replace(step, replayable=not graph.types[writes(step)[0]].host)
    known = set(symbols(*[size for type in graph.inputs.values() for size in type.shape]))
    types = [graph.types.get(name) for name in (*tensors_read(step), *writes(step))]
    steady = all(type and not type.host and known.issuperset(symbols(*type.shape)) for type in types)
    allowed = isinstance(step, Call) or (step.cut is not None and step.cut.replayable)
    return replace(step, replayable=allowed and steady and known.issuperset(symbols_read(step)))


def _any_layout(op: Op) -> Op:
    # A tensor that crossed a cut may not have the strides that made `view` possible in the trace.
    is_view = op.op in ("aten.view.default", "aten._unsafe_view.default")
    return replace(op, op=RESHAPE) if is_view and op.cut not in (IN_PLACE, SHARED) else op


def _call(graph: Graph, ops: list[Op], needed: set[str], pieces: dict[str, Piece]) -> list[Op | Call]:
    made = [name for op in ops for name in writes(op)]
    inside = set(made)
    args = list(dict.fromkeys(name for op in ops for name in tensors_read(op) if name not in inside))
    out = [name for name in made if name in needed]
    if not out:
        return []
    dims = [size for name in args for size in graph.shape(name)]
    sizes = own_sizes(graph, dims, [arg.expr for op in ops for arg in operands(op) if isinstance(arg, Sym)])
    # Compiled code learns sizes only from its inputs, so an empty tensor carries any that none of them has.
    steps: list[Op] = []
    first = {} if graph.checked else {name: size for size in reversed(dims) for name in symbols(size)}
    unseen = [size for size in sizes if size not in dims or first.get(symbols(size)[0], size) != size]
    for size in unseen if unseen or args else [1]:
        options = {"dtype": Const("dtype", "uint8"), "device": Const("device", "target")}
        shape, type = (Sym(size), 0), TensorType((size, 0), "uint8")
        carrier = graph.emit(steps, "aten.empty.memory_format", (shape,), type, kwargs=options, cut=SIZE)
        # Inductor solves for a symbol in the first shape that has it, and cannot undo a division.
        args.insert(0 if {*symbols(size)} & {*symbols(*dims)} else len(args), carrier.name)
    piece = _canonical(graph, ops, args, out, sizes)
    name = codec.digest(piece)[:24]
    pieces[name] = with_sizes(pieces.get(name, piece), graph, sizes)
    return [*steps, Call(name, tuple(args), tuple(out), _modules(ops))]


def _canonical(graph: Graph, ops: list[Op], args: list[str], out: list[str], sizes: list[Expr]) -> Piece:
    names = {name: f"x{index}" for index, name in enumerate(args)}
    names |= {name: f"v{index}" for index, name in enumerate(name for op in ops for name in writes(op))}

    def rename(arg: Arg) -> Arg:
        if isinstance(arg, Sym):
            return Sym(in_own_symbols(arg.expr, sizes))
        return Ref(names[arg.name]) if isinstance(arg, Ref) else arg

    inputs = {
        names[arg]: replace(graph.types[arg], shape=tuple(in_own_symbols(s, sizes) for s in graph.shape(arg)))
        for arg in args
    }
    steps = [
        replace(map_args(op, rename), out=tuple(n and names[n] for n in op.out), module="") for op in ops
    ]
    least = {
        f"s{i}": graph.least[size]
        for i, size in enumerate(sizes)
        if isinstance(size, str) and size in graph.least
    }
    return Piece(inputs, tuple(steps), tuple(names[name] for name in out), least=least)


def _modules(ops: list[Op]) -> tuple[str, ...]:
    """The innermost modules that the ops came from."""
    paths = list(dict.fromkeys(op.module for op in ops if op.module))
    return tuple(path for path in paths if not any(other.startswith(f"{path}.") for other in paths))
