"""Checks what can be checked of code that this machine cannot run: the graph that Inductor made it from.

That graph has been through aotc's fusions and Inductor's decompositions and rewrites. It runs here with
torch's CPU kernels, and with plain torch in place of aotc's. Generated loops and kernels are not checked.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aotc.compat.private_torch import TorchDispatchMode, scaled_mm, schema_of, tree_map_only
from aotc.compiler.check.compat import LAUNCH, kernel_and_arguments
from aotc.compiler.check.packed import first_columns, packed_linear_as_step, packed_weight
from aotc.compiler.check.reference import work
from aotc.compiler.check.stand_ins import STAND_INS, TERMS, folded
from aotc.compiler.check.trials import Candidate, check_piece
from aotc.ir.expr import Expr
from aotc.ir.plan import Piece
from aotc.layers.experts import define_experts
from aotc.quant.format import find_format
from aotc.quant.operators import define_quantized

_CPU = torch.device("cpu")
_WIDENING_STEPS = 8  # about how many elements a `dequantize` makes for each that it reads
_MOST_WORK = 2e8  # about half a second
# For each product: where its left operand is, and the dimension of the next that it sums over.
_PRODUCTS = {
    "aten::mm": (0, -2),
    "aten::bmm": (0, -2),
    "aten::addmm": (1, -2),
    "aten::baddbmm": (1, -2),
    "aotc::wide_linear": (0, -1),
}
_LINEARS = ("aotc::quantized_linear", "aotc::expert_linear")


class NotRunnable(Exception):
    """The graph cannot be run on a CPU."""


def check_graph(
    piece: Piece,
    sizes: Mapping[str, int],
    guards: Sequence[Expr],
    graph: torch.fx.GraphModule,
    shapes: Mapping[str, Sequence[int]],
) -> None:
    """Raises `Wrong` if `graph` differs from the steps of `piece`. `shapes` has those that are fixed."""
    if work(piece, shapes, TERMS) + _widening(piece, shapes) > _MOST_WORK:
        raise NotRunnable("it is too large to run on a CPU")
    if graph.graph.find_nodes(op="call_function", target=scaled_mm):
        raise NotRunnable("its FP8 products have no stand-in for a CPU")
    define_quantized()
    define_experts()

    def run(tensors: list[Tensor]) -> Sequence[Tensor]:
        try:
            return _OnCpu(graph).run(*tensors, enable_io_processing=False)
        except RuntimeError as error:
            raise NotRunnable(f"it does not run on a CPU: {str(error).splitlines()[0][:200]}") from error

    with _ShortSums():
        check_piece(Candidate(piece, sizes, guards, (), run), _CPU, TERMS)


def _widening(piece: Piece, shapes: Mapping[str, Sequence[int]]) -> int:
    """About how many elements are made by dequantizing whole weights, where a format has no kernels."""
    weights = filter(None, map(packed_weight, piece.steps))
    whole = [weight for weight in weights if not find_format(weight.format).kernels]
    return sum(_WIDENING_STEPS * math.prod(shapes[weight.names[0]]) for weight in whole)


class _ShortSums(TorchDispatchMode):
    """Gives the steps and the graph the same cheap stand-in for a long matrix product.

    The left operand is folded to a few columns, so all of it still counts, and meets as many of the right.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args = schema_of(func).name, list(args)
        if name == "aotc::packed_linear":
            with self:
                return packed_linear_as_step(*args)
        if name in _PRODUCTS:
            place, dim = _PRODUCTS[name]
            left, right = args[place : place + 2]
            if left.shape[-1] > TERMS:
                args[place : place + 2] = folded(left), right.narrow(dim, 0, TERMS)
        if name in _LINEARS and args[0].shape[-1] > TERMS:
            x, weight, format = args[:3]
            if format:
                weight = first_columns(weight, format, TERMS, has_experts=name == "aotc::expert_linear")
            else:
                weight = [weight[0].narrow(-2 if args[-1] else -1, 0, TERMS)]
            args[:2] = folded(x), weight
        if name == "aotc::wide_linear":
            return args[0] @ args[1].float().T
        if name == "aotc::wide_rows":
            return args[1][args[0].flatten()]
        return func(*args, **kwargs or {})


class _OnCpu(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: _CPU, (args, dict(kwargs)))
        if target is not LAUNCH:
            return target(*args, **kwargs)
        kernel, arguments = kernel_and_arguments(kwargs)
        if kernel not in STAND_INS:
            raise NotRunnable(f"the kernel {kernel} has no stand-in for a CPU")
        return STAND_INS[kernel](**arguments)
