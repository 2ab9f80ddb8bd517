"""Weight quantization, as a pass that moves the rounding of each linear layer's weight to load time."""

from collections.abc import Iterable
from dataclasses import replace

from aotc.compiler.graph import Graph
from aotc.compiler.passes.linears import Joined
from aotc.ir.plan import Const, Op, Ref, TensorType, writes
from aotc.ops.library import EXPERT_LINEAR, QUANTIZE, QUANTIZED_LINEAR

_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


def quantize(graph: Graph, layers: Iterable[Joined], kind: str) -> None:
    """Stores the weights of `layers`, but for the fixed ones, as `kind`, with a scale for each output."""
    dtype, rounding = _DTYPES[kind], {}
    for weight in [layer.linear.weight for layer in layers if not layer.fixed]:
        type = graph.types[weight]
        values = graph.new_name(replace(type, dtype=dtype))
        scale = graph.new_name(TensorType(type.shape[:-1], "float32"))
        rounding[weight] = Op(QUANTIZE, (Ref(weight), Const("dtype", dtype)), (values, scale), unpack=True)
    graph.steps = [_reading_rounded(step, rounding) if isinstance(step, Op) else step for step in graph.steps]
    # Each is rounded as soon as it is made, so that a load holds only one of them at full size.
    setup = []
    for op in graph.setup:
        setup += [op, *[rounding.pop(name) for name in writes(op) if name in rounding]]
    graph.setup = [*rounding.values(), *setup]


def _reading_rounded(op: Op, rounding: dict[str, Op]) -> Op:
    weight = op.args[1] if len(op.args) > 1 else None
    if not isinstance(weight, Ref) or weight.name not in rounding:
        return op
    rounded = (op.args[0], *map(Ref, writes(rounding[weight.name])))
    if op.op == EXPERT_LINEAR:
        return replace(op, args=(*rounded, *op.args[3:]))
    return replace(op, op=QUANTIZED_LINEAR, args=(*rounded, op.args[2]))
