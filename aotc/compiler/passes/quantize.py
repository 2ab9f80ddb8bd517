"""Weight quantization, as a pass that moves the packing of each linear layer's weight to load time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name
from aotc.compiler.passes.linears import Joined
from aotc.ir.plan import Op, Ref, TensorType, leaves, tensors_read, writes
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import EXPERT_LINEAR, QUANTIZE, QUANTIZED_LINEAR
from aotc.quant.format import find_format
from aotc.quant.operators import packed_tensors


def quantize(graph: Graph, layers: Iterable[Joined], format: str) -> None:
    """Stores the weights of `layers`, but for the fixed ones, in this weight format.

    It runs after the passes that slice and join weights, so none of them meets a packed one.
    """
    packing = {}
    for weight, chosen in _formats(graph, layers, format).items():
        tensors = packed_tensors(graph.shape(weight), chosen)
        names = tuple(graph.new_name(TensorType(shape, dtype_name(dtype))) for shape, dtype in tensors)
        packing[weight] = Op(QUANTIZE, (Ref(weight), chosen), names, unpack=True)
    graph.steps = [_reading_packed(s, packing) if isinstance(s, Op) else s for s in graph.steps]
    # Each is packed as soon as it is made, so that a load holds only one of them at full size.
    setup = []
    for op in graph.setup:
        setup += [op, *[packing.pop(name) for name in writes(op) if name in packing]]
    graph.setup = [*packing.values(), *setup]


def _formats(graph: Graph, layers: Iterable[Joined], format: str) -> dict[str, str]:
    """The format of each weight to pack. A head that is tied to the embedding may get a copy in another."""
    formats, users, for_head = {}, graph.users(), find_format(format).tied_head
    tables = [tensors_read(op)[0] for op in graph.ops() if base_name(op) == "embedding"]
    ties = {frozenset(graph.weights[name].tied) for name in tables if name in graph.weights} - {frozenset()}
    for layer in layers:
        weight = layer.linear.weight
        if not layer.fixed:
            formats[weight] = format
        elif for_head and len(users[weight]) == 1 and frozenset(graph.weights[weight].tied) in ties:
            formats |= {} if layer.linear.transposed else {weight: for_head}
    return formats


def _reading_packed(op: Op, packing: dict[str, Op]) -> Op:
    weight = next(leaves(op.args[1:2]), None)
    if not isinstance(weight, Ref) or weight.name not in packing:
        return op
    step = packing[weight.name]
    return reading_packed(op, writes(step), str(step.args[1]))


def reading_packed(op: Op, tensors: Sequence[str], format: str) -> Op:
    """The linear layer `op`, with the tensors of a weight format in place of its weight."""
    packed = (op.args[0], tuple(map(Ref, tensors)), format)
    if op.op == EXPERT_LINEAR:
        return replace(op, args=(*packed, *op.args[3:]))
    # A fixed layer is as it was traced, so a bias that it lacks may be left out.
    return replace(op, op=QUANTIZED_LINEAR, args=(*packed, op.args[2] if len(op.args) > 2 else None))
