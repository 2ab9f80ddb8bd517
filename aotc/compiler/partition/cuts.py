"""Decides which ops stay outside compiled code, and says why."""

import re
from collections.abc import Sequence
from dataclasses import replace

from aotc.compiler.cut_kinds import (
    ATTENDS,
    COLLECTIVE,
    CUSTOM,
    HOST_READ,
    HOST_VALUE,
    INDEX,
    INEXACT,
    NAMED,
    NO_CODE,
    ON_HOST,
    RANDOM,
)
from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name, is_random
from aotc.compiler.partition.inexact import is_inexact
from aotc.compiler.passes.simplify import shape_arg
from aotc.ir.expr import symbols
from aotc.ir.plan import (
    Branch,
    Const,
    Cut,
    Op,
    Ref,
    Step,
    Sym,
    TensorType,
    symbols_read,
    tensors_read,
    writes,
)
from aotc.ops.library import ALL_GATHER, ALL_REDUCE, EXPECT, LOWERED, SCALAR_TENSOR
from aotc.recipes.recipe import Recipe

_BY_OP = {
    ALL_REDUCE: COLLECTIVE,
    ALL_GATHER: COLLECTIVE,
    **dict.fromkeys(LOWERED),
    "aten.scaled_dot_product_attention.default": ATTENDS,
}
_UNCHECKED = {
    "embedding", "index", "index_select", "gather", "take", "take_along_dim", "scatter", "scatter_add",
    "scatter_reduce", "index_put", "index_add", "index_copy", "index_fill", "one_hot", "nll_loss",
    "nll_loss_nd", "cross_entropy_loss", "embedding_bag", "floor_divide", "remainder", "fmod", "div",
    "max_unpool2d", "max_unpool3d", "put", "index_reduce",
}  # fmt: skip
_NO_CODE = re.compile(
    r"fft_.*|linalg_(?!(vector_norm|norm|matmul|multi_dot|cross|vecdot|diagonal)$).*|(log|slog)?det|p?inverse"
    r"|cholesky.*|svd|qr|lu_solve|matrix_(exp|power)|nuclear_norm|lstm|gru|rnn_(tanh|relu)|i?stft|.*_window"
    r"|(special_)?(digamma|polygamma|psi|i0e|i1e|ndtri|zeta|gammaincc?)|igammac?|special_.*_polynomial_.*"
    r"|_upsample_.*_aa|ctc_loss|histogram(dd)?|(nan)?median|conv_tbc"
)
_ARITHMETIC = {"aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.div.Tensor"}


def mark_cuts(graph: Graph, recipe: Recipe) -> None:
    """Marks each op that is a cut by its nature or by the recipe. A kind that an op has already stays."""
    graph.steps = _mark(graph, graph.steps, recipe)


def names_op(name: str, op: Op) -> bool:
    """Whether a recipe's `name`, such as `relu`, `aten::relu` or `aten.relu.default`, means `op`."""
    name = name.replace("::", ".").removeprefix("torch.ops.")
    for prefix in ("torch.nn.functional.", "F.", "torch."):
        name = name.removeprefix(prefix)
    return name in (op.op, op.op.rpartition(".")[0], op.op.split(".")[1])


def may_be_uncut(op: Op) -> bool:
    """Whether `op` is a cut that a recipe's `no_cuts` can take away."""
    return op.op in _BY_OP and not op.op.startswith("aotc.")


def _mark(graph: Graph, steps: Sequence[Step], recipe: Recipe) -> list[Step]:
    sizes = set(symbols(*[size for type in graph.inputs.values() for size in type.shape]))
    marked: list[Step] = []
    for step in steps:
        if isinstance(step, Branch):
            sides = [tuple(_mark(graph, side, recipe)) for side in (step.then, step.otherwise)]
            marked.append(Branch(step.condition, *sides))
        elif isinstance(step, Op):
            cut = step.cut or _cut_of(graph, step, recipe)
            data = set(symbols_read(step)) - sizes
            if not cut and data and takes_operand(graph, step):
                marked += _with_tensor_operand(graph, step)
            elif not cut and data and (step.op in _ARITHMETIC or data - _sizes_of(graph, step)):
                marked.append(replace(step, cut=HOST_VALUE))
            else:
                marked.append(replace(step, cut=cut))
            if cut == CUSTOM:
                marked += _expectations(graph, step)
        else:
            marked.append(step)
    return marked


def _cut_of(graph: Graph, op: Op, recipe: Recipe) -> Cut | None:
    if any(name not in graph.types for name in writes(op)) or base_name(op).startswith("_assert"):
        return HOST_READ
    if any(names_op(name, op) for name in recipe.cuts):
        return NAMED
    if op.op in _BY_OP and not (may_be_uncut(op) and any(names_op(n, op) for n in recipe.no_cuts)):
        return _BY_OP[op.op]
    if not op.op.startswith(("aten.", "prims.")):
        return CUSTOM
    if not graph.checked and _may_be_out_of_range(graph, op):
        return INDEX
    if is_random(op):
        return RANDOM
    types = [graph.types[name] for name in (*tensors_read(op), *writes(op))]
    # Inductor has code for only a few operators on complex numbers, which the known models keep to.
    is_complex = not graph.checked and any(type.dtype.startswith("complex") for type in types)
    if is_complex or _NO_CODE.fullmatch(base_name(op)):
        return NO_CODE
    if any(type.host for type in types):
        return ON_HOST
    return INEXACT if is_inexact(op, graph.types) else None


def _may_be_out_of_range(graph: Graph, op: Op) -> bool:
    """Whether a tensor of integers could make `op` read out of bounds, or divide by zero."""
    name = base_name(op).rstrip("_")
    if name not in _UNCHECKED:
        return False
    operands = tensors_read(op)[name != "one_hot" :]
    return any(graph.types[operand].dtype.startswith(("int", "uint")) for operand in operands)


def _expectations(graph: Graph, op: Op) -> list[Op]:
    """Checks of a custom op's results against its fake implementation, which the next piece trusts."""
    if graph.checked or op.op.startswith("aotc."):
        return []
    types = {name: graph.types[name] for name in writes(op) if name in graph.types}
    return [Op(EXPECT, (Ref(n), shape_arg(t), t.dtype, op.op), (), cut=CUSTOM) for n, t in types.items()]


def _sizes_of(graph: Graph, op: Op) -> set[str]:
    return set(symbols(*[size for name in (*tensors_read(op), *writes(op)) for size in graph.shape(name)]))


def takes_operand(graph: Graph, op: Op) -> bool:
    """Whether `op` is arithmetic whose scalar can be given to compiled code as a tensor."""
    if op.op not in _ARITHMETIC:
        return False
    if op.kwargs or len(op.args) != 2 or not isinstance(op.args[0], Ref) or not isinstance(op.args[1], Sym):
        return False
    type = graph.types[writes(op)[0]]
    return graph.types[op.args[0].name] == type and "float" in type.dtype


def _with_tensor_operand(graph: Graph, op: Op) -> list[Op]:
    """`op` with its scalar passed as a tensor, so that neither compiled code nor a CUDA graph bakes it in."""
    steps: list[Op] = []
    (x, scalar), type = op.args, graph.types[writes(op)[0]]
    # Eager does half-precision arithmetic in float32, and does not round the scalar first.
    wide = replace(type, dtype="float64" if type.dtype == "float64" else "float32")
    options = {"dtype": Const("dtype", "float64"), "device": Const("device", "target")}
    operand = graph.emit(steps, SCALAR_TENSOR, (scalar,), TensorType((), "float64"), kwargs=options)
    steps[0] = replace(steps[0], cut=HOST_VALUE, module=op.module)
    # A cast takes a number past float32's range to infinity, as eager does, where `scalar_tensor` raises.
    cast = Const("dtype", wide.dtype)
    operand = graph.emit(
        steps, "aten.to.dtype", (operand, cast), TensorType((), wide.dtype), module=op.module
    )
    if wide == type:
        return [*steps, replace(op, args=(x, operand))]
    x = graph.emit(steps, "aten.to.dtype", (x, cast), wide, module=op.module)
    result = graph.emit(steps, op.op, (x, operand), wide, module=op.module)
    return [*steps, Op("aten.to.dtype", (result, Const("dtype", type.dtype)), op.out, module=op.module)]
