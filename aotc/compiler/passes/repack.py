"""Makes the linear layers that a checkpoint has quantized multiply by their packed weights.

Until here such a weight is sliced and joined as if it were plain. One that this pass leaves, because another
kind of operator reads it, is widened at load.
"""

from collections.abc import Iterable
from dataclasses import replace

from aotc.compiler.graph import Graph, resized
from aotc.compiler.passes.linears import Joined, Linear, kept_scheme, replace_steps, routers
from aotc.compiler.passes.quantize import reading_packed
from aotc.compiler.passes.simplify import RESHAPE, shape_arg
from aotc.ir.plan import Op, Ref, TensorType, leaves, writes
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import ALL_REDUCE, REPACK
from aotc.quant.operators import packed_tensors
from aotc.quant.stored import columns_of, layout_of


def keep_packed(graph: Graph, layers: Iterable[Joined]) -> None:
    """Adds a setup step for each such layer among `layers`, in place of those that would join its weights."""
    packed = {
        layer.linear.weight: (layer, scheme)
        for layer in layers
        if not layer.fixed and (scheme := kept_scheme(graph, layer.parts[0]))
    }
    changes = {}
    for op in graph.ops():
        weight = next(leaves(op.args[1:2]), None)
        if not isinstance(weight, Ref) or weight.name not in packed:
            continue
        (layer, scheme), type = packed[weight.name], graph.types[weight.name]
        columns, inputs = columns_of(graph.weights[layer.parts[0].weight])
        format = layout_of(scheme, columns, inputs, type.dtype).key
        tensors = packed_tensors(graph.shape(weight), format)
        names = [graph.new_name(TensorType(shape, dtype_name(dtype))) for shape, dtype in tensors]
        steps, step = list[Op](), reading_packed(op, names, format)
        if scheme.reordered:
            names.append(graph.new_name(TensorType((*type.shape[:-2], len(columns)), "int64")))
            x = _whole_input(graph, steps, layer.linear, columns, inputs)
            step = replace(step, args=(_in_order(graph, steps, layer.linear, x, names[-1]), *step.args[1:]))
        parts = tuple(Ref(part.weight) for part in layer.parts)
        graph.setup.append(Op(REPACK, (parts, format), tuple(names), unpack=True))
        changes[writes(op)[0]] = [*steps, step]
    if changes:
        replace_steps(graph, changes)


def widened_weights(graph: Graph) -> list[str]:
    """The weights that are surely quantized, and that a load has to widen."""
    if not any(weight.packing for weight in graph.weights.values()):
        return []
    kept = {leaf for op in graph.setup if op.op == REPACK for leaf in leaves(op.args[0])}
    # A router is small, and a library may have skipped it.
    choosing = routers(graph)
    kept |= {op.args[1] for op in graph.ops() if choosing.intersection(writes(op))}
    weights = [weight for name, weight in graph.weights.items() if Ref(name) not in kept]
    return [weight.name for weight in weights if weight.packing and weight.packing.is_certain]


def _whole_input(graph: Graph, steps: list[Op], linear: Linear, columns: range, inputs: int) -> Ref:
    """Every rank's part of the input. A rank keeps whole groups, whose inputs may be on any rank."""
    if len(columns) == inputs:
        return Ref(linear.x)
    type, margins = resized(graph.types[linear.x], -1, inputs), (columns.start, inputs - columns.stop)
    padded = graph.emit(
        steps, "aten.constant_pad_nd.default", (Ref(linear.x), margins), type, module=linear.module
    )
    return graph.emit(steps, ALL_REDUCE, (padded,), type, module=linear.module)


def _in_order(graph: Graph, steps: list[Op], linear: Linear, x: Ref, order: str) -> Ref:
    """The inputs in the order of the stored columns, which differs from one expert to the next."""
    type, width, module = graph.types[x.name], graph.shape(order)[-1], linear.module
    if not linear.routing:
        args = (x, -1, Ref(order))
        return graph.emit(steps, "aten.index_select.default", args, resized(type, -1, width), module=module)
    ids = Ref(linear.routing[0])
    chosen = graph.shape(ids)
    if len(type.shape) == 2:
        for op, count in ((RESHAPE, 1), ("aten.expand.default", chosen[1])):
            view = replace(type, shape=(chosen[0], count, type.shape[-1]))
            x, base = graph.emit(steps, op, (x, shape_arg(view)), view, module=module), x
            graph.bases[x.name] = base.name
    index = TensorType((*chosen, width), "int64")
    places = graph.emit(steps, "aten.embedding.default", (Ref(order), ids), index, module=module)
    result = replace(index, dtype=type.dtype)
    return graph.emit(steps, "aten.gather.default", (x, -1, places), result, module=module)
