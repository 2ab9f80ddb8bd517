"""What is folded into a linear of one row, with the fused kernel in Triton's interpreter."""

import pytest
import torch

from aotc.compiler.backend.gpu.row_fusion import ROW_LINEAR, fuse_rows
from aotc.compiler.backend.linears import gpu_lowerings
from aotc.compiler.interpret import run_steps
from aotc.ir.plan import Const, Piece, TensorType
from aotc.ops.dispatch import find_op
from tests.support.interpreted_kernels import interpreting
from tests.support.pieces import op, random_inputs, run_eagerly

pytest.importorskip("triton")

from aotc.compiler.backend.gpu import linears

CPU = torch.device("cpu")
WIDTH = 1030  # more than one block of float32
NORM = (
    op("pow.Tensor_Scalar", "square", "%x", 2),
    op("mean.dim", "mean", "%square", (-1,), True),
    op("add.Tensor", "padded", "%mean", 0.25),
    op("rsqrt.default", "factor", "%padded"),
    op("mul.Tensor", "unit", "%x", "%factor"),
    op("mul.Tensor", "normed", "%gain", "%unit"),
)
LINEAR = op("linear.default", "both", "%normed", "%weight", "%bias")
GATE = (
    op("slice.Tensor", "first", "%both", -1, 0, 5),
    op("slice.Tensor", "second", "%both", -1, 5, 10),
    op("silu.default", "open", "%first"),
    op("mul.Tensor", "gated", "%open", "%second"),
)
SUM = op("add.Tensor", "sum", "%other", "%gated")


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(linears, "wrap_triton", lambda kernel: kernel)
    with interpreting():
        yield


def folded(piece, sizes):
    """What each fused linear took in, once the fused piece has given the results of the plain one."""
    inputs = random_inputs(piece, {**sizes, "n": 1})
    values, lowered = dict(zip(piece.inputs, inputs, strict=True)), gpu_lowerings(False, False)
    copies = [x.clone() for x in inputs]
    run_steps(piece, sizes, copies, CPU, lambda step: find_op(step.op), on_result=values.__setitem__)
    fused = fuse_rows(piece, values, CPU)
    results = run_steps(fused, sizes, inputs, CPU, lambda step: lowered.get(step.op) or find_op(step.op))
    torch.testing.assert_close(results, run_eagerly(piece, sizes, inputs), atol=1e-4, rtol=1e-4)
    return [
        " ".join(name for name in ("gain", "gate", "added") if name in step.kwargs)
        for step in fused.steps
        if step.op == ROW_LINEAR
    ]


def block(*changes, outputs=("sum",), **shapes):
    """A norm, a linear, a gate and a sum. A change replaces the step with its result, or follows the norm."""
    shapes = {
        "x": (1, WIDTH),
        "gain": (WIDTH,),
        "weight": (10, WIDTH),
        "bias": (10,),
        "other": (1, 5),
    } | shapes
    steps = {step.out: step for step in (*NORM, LINEAR, *GATE, SUM)}
    new = [step for step in changes if step.out not in steps]
    steps = list((steps | {step.out: step for step in changes if step.out in steps}).values())
    inputs = {name: TensorType(shape, "float32") for name, shape in shapes.items()}
    return Piece(inputs, (*steps[:6], *new, *steps[6:]), outputs)


CASES = {
    "all": (block(), ["gain gate added"]),
    "torch's norm": (
        block(op("rms_norm.default", "normed", "%x", (WIDTH,), "%gain", 0.25)),
        ["gain gate added"],
    ),
    "tanh GELU": (block(op("gelu.default", "open", "%first", approximate="tanh")), ["gain gate added"]),
    "exact GELU": (block(op("gelu.default", "open", "%first")), ["gain"]),
    "two rows": (block(x=(2, WIDTH)), []),
    "the norm of another tensor": (block(op("pow.Tensor_Scalar", "square", "%gain", 2)), ["gate added"]),
    "a fourth power": (block(op("pow.Tensor_Scalar", "square", "%x", 4)), ["gate added"]),
    "a mean of each element": (block(op("mean.dim", "mean", "%square", (0,), True)), ["gate added"]),
    "a scaled epsilon": (block(op("add.Tensor", "padded", "%mean", 0.25, alpha=3)), ["gate added"]),
    "one gain for all": (block(gain=(1,)), ["gate added"]),
    "rounding that the model asked for": (
        block(
            op("to.dtype", "coarse", "%normed", Const("dtype", "bfloat16")),
            op("to.dtype", "fine", "%coarse", Const("dtype", "float32")),
            op("linear.default", "both", "%fine", "%weight"),
        ),
        ["gate added"],
    ),
    "a change in place": (block(op("mul_.Tensor", "doubled", "%normed", 2)), [""]),
    "halves the other way round": (
        block(
            op("slice.Tensor", "first", "%both", -1, 5, 10), op("slice.Tensor", "second", "%both", -1, 0, 5)
        ),
        ["gain"],
    ),
    "halves of another tensor": (
        block(
            op("chunk.default", ("low", "high"), "%gain", 2),
            op("silu.default", "open", "%low"),
            op("mul.Tensor", "gated", "%open", "%high"),
            other=(WIDTH // 2,),
        ),
        ["gain"],
    ),
    "every other element": (block(op("slice.Tensor", "first", "%both", -1, 0, 10, 2)), ["gain"]),
    "a product that is also a result": (block(outputs=("sum", "both")), ["gain"]),
    "a half that is also a result": (block(outputs=("sum", "second")), ["gain"]),
    "a gate that is also a result": (block(outputs=("sum", "gated")), ["gain gate"]),
    "a scaled sum": (block(op("add.Tensor", "sum", "%other", "%gated", alpha=2)), ["gain gate"]),
    "a sum of the product with itself": (block(op("add.Tensor", "sum", "%gated", "%gated")), ["gain gate"]),
    "a sum that broadcasts": (block(other=(5, 1)), ["gain gate"]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_what_the_kernel_computes_is_folded(case):
    piece, expected = CASES[case]
    assert folded(piece, {}) == expected


def test_an_outer_product_keeps_the_layout_that_later_views_rely_on():
    steps = (
        op("transpose.int", "left", "%a", 0, 1),
        op("transpose.int", "right", "%b", 0, 1),
        op("matmul.default", "outer", "%left", "%right"),
        op("reshape.default", "flat", "%outer", (15, 24)),
        op("mul_.Tensor", "doubled", "%flat", 2),
    )
    types = {"a": TensorType((3, 5, 4, 1), "float32"), "b": TensorType((3, 5, 1, 6), "float32")}
    assert folded(Piece(types, steps, ("outer",)), {}) == []
