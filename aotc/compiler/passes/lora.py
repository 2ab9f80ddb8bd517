"""LoRA, as a pass that adds `x A B` to each linear layer and embedding, with A and B made as zeros at load.

It runs after the tensor-parallel pass. A rank then needs only the part of A or B that matches its slice of
the weight, and the layer's all-reduce adds up the adapter's results too.
"""

from collections.abc import Iterable
from dataclasses import replace

from aotc.compiler.graph import Graph, resized
from aotc.compiler.passes.linears import LINEAR, Joined, Linear, replace_steps
from aotc.ir.expr import evaluate
from aotc.ir.plan import Const, Op, Ref, TensorType, Weight, tensors_read, writes
from aotc.ir.specs.adapters import Adaptable, LoraSlot

_EMBEDDING = "aten.embedding.default"


def add_adapters(graph: Graph, layers: Iterable[Joined], rank: int) -> tuple[list[Adaptable], list[LoraSlot]]:
    """Makes the LoRA slots for an adapter of up to this rank. Joined layers share one `down` and one `up`."""
    makers = {name: op for op in graph.ops() for name in writes(op)}
    adapted = [(LINEAR, layer.linear, layer.parts) for layer in layers if not layer.linear.routing]
    adapted += [(_EMBEDDING, table, (table,)) for op in graph.ops() if (table := _as_table(graph, op))]
    modules, slots, changes = [], [], {}
    for kind, whole, parts in adapted:
        if not any(_owns_weight(graph, part) for part in parts):
            continue
        rows, columns = graph.shape(whole.weight)
        inputs, outputs = (rows, columns) if whole.transposed else (columns, rows)
        type, width = graph.types[whole.out], rank * len(parts)
        down = _zeros(graph, (inputs, width) if kind == _EMBEDDING else (width, inputs), type.dtype)
        up, row = _zeros(graph, (outputs, width), type.dtype), 0
        for index, part in enumerate(parts):
            weight = graph.weights[part.weight]
            dims = (0, 1) if part.transposed else (1, 0)
            if _owns_weight(graph, part):
                sizes = [_size(weight, dim) for dim in dims]
                modules.append(Adaptable(part.module, weight.name, sizes[0], sizes[1], kind == _EMBEDDING))
                spans = [_span(weight, dim) for dim in dims]
                slots.append(LoraSlot(part.module, down.name, up.name, index * rank, row, *spans))
            row += graph.shape(part.out)[-1]

        base = graph.new_name(type)
        steps = [replace(makers[whole.out], out=(base,))]
        args = (down, Ref(whole.x)) if kind == _EMBEDDING else (Ref(whole.x), down)
        low = graph.emit(steps, kind, args, resized(type, -1, width), module=whole.module)
        change = graph.emit(steps, LINEAR, (low, up), type, module=whole.module)
        total = Op("aten.add.Tensor", (Ref(base), change), (whole.out,), module=whole.module)
        changes[whole.out] = [*steps, total]
    replace_steps(graph, changes)
    return list(dict.fromkeys(modules)), slots


def _as_table(graph: Graph, op: Op) -> Linear | None:
    """An embedding, as the transposed linear layer that it is on one-hot inputs."""
    if op.op != _EMBEDDING or tensors_read(op)[0] not in graph.weights:
        return None
    table, ids = tensors_read(op)
    return Linear(ids, table, None, writes(op)[0], True, op.module)


def _owns_weight(graph: Graph, linear: Linear) -> bool:
    weight = graph.weights[linear.weight]
    return f"{linear.module}.weight" in (weight.name, *weight.sources)


def _size(weight: Weight, dim: int) -> int:
    return evaluate(weight.type.shape[dim], {})


def _span(weight: Weight, dim: int) -> tuple[int, int]:
    span = (0, _size(weight, dim))
    for along, start, stop in weight.slices:
        if along == dim:
            span = (span[0] + start, span[0] + stop)
    return span


def _zeros(graph: Graph, shape: tuple[int, int], dtype: str) -> Ref:
    options = {"dtype": Const("dtype", dtype), "device": Const("device", "target")}
    return graph.emit(graph.setup, "aten.zeros.default", (shape,), TensorType(shape, dtype), kwargs=options)
