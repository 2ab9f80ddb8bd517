"""Weight quantization, as a pass that moves the packing of each linear layer's weight to load time."""

from collections.abc import Iterable
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import Joined
from aotc.ir.plan import Op, Ref, TensorType, leaves, writes
from aotc.ops.dispatch import dtype_name
from aotc.ops.library import EXPERT_LINEAR, QUANTIZE, QUANTIZED_LINEAR
from aotc.quant.operators import packed_tensors


def quantize(graph: Graph, layers: Iterable[Joined], format: str) -> None:
    """Stores the weights of `layers`, but for the fixed ones, in this weight format.

    It runs after the passes that slice and join weights, so none of them meets a packed one.
    """
    packing = {}
    for weight in [layer.linear.weight for layer in layers if not layer.fixed]:
        tensors = packed_tensors(graph.shape(weight), format)
        names = tuple(graph.new_name(TensorType(shape, dtype_name(dtype))) for shape, dtype in tensors)
        packing[weight] = Op(QUANTIZE, (Ref(weight), format), names, unpack=True)
    graph.steps = [_reading_packed(s, packing, format) if isinstance(s, Op) else s for s in graph.steps]
    # Each is packed as soon as it is made, so that a load holds only one of them at full size.
    setup = []
    for op in graph.setup:
        setup += [op, *[packing.pop(name) for name in writes(op) if name in packing]]
    graph.setup = [*packing.values(), *setup]


def _reading_packed(op: Op, packing: dict[str, Op], format: str) -> Op:
    weight = next(leaves(op.args[1:2]), None)
    if not isinstance(weight, Ref) or weight.name not in packing:
        return op
    packed = (op.args[0], tuple(map(Ref, writes(packing[weight.name]))), format)
    if op.op == EXPERT_LINEAR:
        return replace(op, args=(*packed, *op.args[3:]))
    return replace(op, op=QUANTIZED_LINEAR, args=(*packed, op.args[2]))
