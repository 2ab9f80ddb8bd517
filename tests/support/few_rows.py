"""Pieces for the kernels of a few tokens, which tests run in Triton's interpreter and on a GPU."""

from aotc.ir.plan import Const, Piece, Sym, TensorType
from tests.support.pieces import op


def piece_of(steps, changes, outputs, shapes, dtype):
    """Each of `changes` replaces the step with its result."""
    steps = {step.out: step for step in (*steps, *changes)}
    inputs = {name: TensorType(shape, dtype) for name, shape in shapes.items()}
    return Piece(inputs, tuple(steps.values()), outputs, batch=("n",))


def norm(x, gain, out, dtype, epsilon=0.25):
    """The steps of an RMS norm, as transformers writes it."""
    return (
        op("to.dtype", f"{out}.wide", f"%{x}", Const("dtype", "float32")),
        op("pow.Tensor_Scalar", f"{out}.square", f"%{out}.wide", 2),
        op("mean.dim", f"{out}.mean", f"%{out}.square", (-1,), True),
        op("add.Tensor", f"{out}.padded", f"%{out}.mean", epsilon),
        op("rsqrt.default", f"{out}.factor", f"%{out}.padded"),
        op("mul.Tensor", f"{out}.unit", f"%{out}.wide", f"%{out}.factor"),
        op("to.dtype", f"{out}.narrow", f"%{out}.unit", Const("dtype", dtype)),
        op("mul.Tensor", out, f"%{gain}", f"%{out}.narrow"),
    )


def mlp(*changes, hidden=72, inner=40, dtype="float16", outputs=("sum", "normed"), **shapes):
    """A gated MLP with biases, a residual sum and a norm."""
    steps = (
        op("linear.default", "both", "%x", "%up", "%up_bias"),
        op("slice.Tensor", "first", "%both", -1, 0, inner),
        op("slice.Tensor", "second", "%both", -1, inner, 2 * inner),
        op("silu.default", "open", "%first"),
        op("mul.Tensor", "gated", "%open", "%second"),
        op("linear.default", "product", "%gated", "%down", "%down_bias"),
        op("add.Tensor", "sum", "%residual", "%product"),
        *norm("sum", "gain", "normed", dtype),
    )
    usual = dict.fromkeys(("x", "residual"), (1, "n", hidden)) | dict.fromkeys(
        ("gain", "down_bias"), (hidden,)
    )
    usual |= {"up": (2 * inner, hidden), "up_bias": (2 * inner,), "down": (hidden, inner)}
    return piece_of(steps, changes, outputs, usual | shapes, dtype)


def heads(*changes, hidden=520, size=12, rotary=8, dtype="float16", outputs=("q", "k", "v"), **shapes):
    """A projection to 3 heads of queries and 1 of keys and values, with norms, and RoPE on some columns."""
    steps = [op("linear.default", "all", "%x", "%weight", "%bias")]
    for name, start, count in (("q", 0, 3), ("k", 3, 1), ("v", 4, 1)):
        steps += [
            op("slice.Tensor", f"{name}.cut", "%all", -1, start * size, (start + count) * size),
            op("reshape.default", f"{name}.heads", f"%{name}.cut", (1, Sym("n"), count, size)),
        ]
        if name == "v":
            steps += [op("transpose.int", "v.done", "%v.heads", 1, 2)]
        else:
            steps += [
                *norm(f"{name}.heads", f"{name}_gain", f"{name}.normed", dtype),
                op("transpose.int", f"{name}.turned", f"%{name}.normed", 1, 2),
                op("slice.Tensor", f"{name}.head", f"%{name}.turned", 3, 0, rotary),
                op("slice.Tensor", f"{name}.tail", f"%{name}.turned", 3, rotary, size),
                op("slice.Tensor", f"{name}.low", f"%{name}.head", 3, 0, rotary // 2),
                op("slice.Tensor", f"{name}.high", f"%{name}.head", 3, rotary // 2, rotary),
                op("neg.default", f"{name}.minus", f"%{name}.high"),
                op("cat.default", f"{name}.swapped", (f"%{name}.minus", f"%{name}.low"), -1),
                op("mul.Tensor", f"{name}.straight", f"%{name}.head", "%cos"),
                op("mul.Tensor", f"{name}.crossed", f"%{name}.swapped", "%sin"),
                op("add.Tensor", f"{name}.rotated", f"%{name}.straight", f"%{name}.crossed"),
                op("cat.default", f"{name}.done", (f"%{name}.rotated", f"%{name}.tail"), -1),
            ]
        steps += [op("select.int", f"{name}.one", f"%{name}.done", 0, 0)]
        steps += [op("transpose.int", name, f"%{name}.one", 0, 1)]
    usual = {"x": (1, "n", hidden), "weight": (5 * size, hidden), "bias": (5 * size,)}
    usual |= dict.fromkeys(("q_gain", "k_gain"), (size,)) | dict.fromkeys(("cos", "sin"), (1, 1, "n", rotary))
    return piece_of(steps, changes, outputs, usual | shapes, dtype)
