"""Small pieces for the tests of native code, and a plain interpreter that judges their artifacts."""

import torch

from aotc.ir.expr import evaluate
from aotc.ir.plan import Const, Op, Piece, Ref, Sym, TensorType, map_leaves
from aotc.ops.dispatch import constant, find_dtype, find_op


def op(name, out, *args, **kwargs):
    """An aten step. Arguments that start with `%` name tensors."""
    args = map_leaves(args, lambda a: Ref(a[1:]) if isinstance(a, str) and a.startswith("%") else a)
    unpack = isinstance(out, tuple)
    return Op(f"aten.{name}", args, out if unpack else (out,), kwargs, unpack)


def layer(hidden=48, inner=80, dtype="float32"):
    """The shape of a decoder's pieces: norm, gated MLP, residual, heads, and logits at `m` of `n` rows."""
    shapes = {
        "x": ("n", hidden),
        "norm": (hidden,),
        "up": (2 * inner, hidden),
        "down": (hidden, inner),
        "bias": (hidden,),
    }
    inputs = {name: TensorType(shape, dtype) for name, shape in shapes.items()}
    steps = (
        op("to.dtype", "wide", "%x", Const("dtype", "float32")),
        op("pow.Tensor_Scalar", "square", "%wide", 2),
        op("mean.dim", "mean", "%square", (-1,), True),
        op("add_.Tensor", "padded", "%mean", 1e-5),
        op("rsqrt.default", "scale", "%padded"),
        op("mul.Tensor", "unit", "%wide", "%scale"),
        op("to.dtype", "narrow", "%unit", Const("dtype", dtype)),
        op("mul.Tensor", "normed", "%norm", "%narrow"),
        op("unsqueeze.default", "batched", "%normed", 0),
        op("linear.default", "both", "%batched", "%up"),
        op("split.Tensor", ("gate", "value"), "%both", inner, -1),
        op("silu.default", "open", "%gate"),
        op("mul.Tensor", "gated", "%open", "%value"),
        op("linear.default", "mlp", "%gated", "%down", "%bias"),
        op("add.Tensor", "sum", "%mlp", "%x"),
        op("reshape.default", "heads", "%sum", (Sym("n"), -1, 8)),
        op("transpose.int", "by_head", "%heads", 0, 1),
        op("index.Tensor", "picked", "%sum", (None, "%at")),
        op("arange.default", "count", Sym(("mul", 2, "m")), device=Const("device", "target")),
        op("reshape.default", "split_heads", "%value", (1, Sym("n"), -1, 8)),
        op("transpose.int", "head_major", "%split_heads", 1, 2),
        op("flip.default", "rotated", "%head_major", (3,)),
        op("add.Tensor", "turned", "%head_major", "%rotated"),
        op("select.int", "unbatched", "%turned", 0, 0),
        op("transpose.int", "keys", "%unbatched", 0, 1),
        op("view.default", "flat", "%x", (-1,)),
    )
    inputs["at"] = TensorType(("m",), "int64")
    return Piece(inputs, steps, ("by_head", "picked", "count", "keys", "flat"), batch=("n", "m"))


def encoder():
    """Operators for which torch picks a layout by size: a convolution, batched matmuls and attention."""
    shapes = {"image": ("m", 3, "n", 4), "filters": (16, 3, 1, 4), "weight": (16, 16)}
    steps = (
        op("conv2d.default", "patches", "%image", "%filters"),
        op("flatten.using_ints", "channels", "%patches", 2),
        op("transpose.int", "tokens", "%channels", 1, 2),
        op("linear.default", "projected", "%tokens", "%weight"),
        op("reshape.default", "heads", "%projected", (Sym("m"), Sym("n"), 2, 8)),
        op("transpose.int", "q", "%heads", 1, 2),
        op("transpose.int", "k", "%q", 2, 3),
        op("matmul.default", "scores", "%q", "%k"),
        op("matmul.default", "mixed", "%scores", "%q"),
        op("scaled_dot_product_attention.default", "attended", "%q", "%q", "%mixed"),
        op("transpose.int", "by_token", "%attended", 1, 2),
        op("flatten.using_ints", "joined", "%by_token", 2),
    )
    return Piece({name: TensorType(shape, "float32") for name, shape in shapes.items()}, steps, ("joined",))


def random_inputs(piece, sizes, device="cpu"):
    """Tensors for `piece`. Integers are valid indices below the size `n`."""
    tensors = []
    for kind in piece.inputs.values():
        shape, dtype = [evaluate(size, sizes) for size in kind.shape], find_dtype(kind.dtype)
        tensor = torch.randn(shape) / 4 if dtype.is_floating_point else torch.randint(sizes["n"], shape)
        tensors.append(tensor.to(device, dtype))
    return tensors


def run_eagerly(piece, sizes, tensors):
    """The results of `piece`, by torch's own kernels."""
    values = dict(zip(piece.inputs, tensors, strict=True))

    def resolve(leaf):
        if isinstance(leaf, Ref):
            return values[leaf.name]
        if isinstance(leaf, Sym):
            return evaluate(leaf.expr, sizes)
        return constant(leaf, tensors[0].device) if isinstance(leaf, Const) else leaf

    for step in piece.steps:
        kwargs = {name: map_leaves(value, resolve) for name, value in step.kwargs.items()}
        result = find_op(step.op)(*map_leaves(step.args, resolve), **kwargs)
        values.update(zip(step.out, result if step.unpack else [result], strict=True))
    return [values[name] for name in piece.outputs]
