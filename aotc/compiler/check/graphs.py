"""Checks what can be checked of code that this machine cannot run: the graph that Inductor made it from.

That graph has been through aotc's fusions and Inductor's decompositions and rewrites. It runs here with
torch's CPU kernels, and with plain torch in place of aotc's. Generated loops and kernels are not checked.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aotc.compat.private_torch import TorchDispatchMode, schema_of, tree_map_only
from aotc.compiler.check.compat import LAUNCH, kernel_and_arguments
from aotc.compiler.check.packed import first_columns, packed_weight
from aotc.compiler.check.reference import work
from aotc.compiler.check.trials import Candidate, check_piece
from aotc.ir.expr import Expr
from aotc.ir.plan import Piece
from aotc.layers.experts import define_experts
from aotc.quant.format import find_format
from aotc.quant.operators import define_quantized

_CPU = torch.device("cpu")
_TERMS = 32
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
    if work(piece, shapes, _TERMS) + _widening(piece, shapes) > _MOST_WORK:
        raise NotRunnable("it is too large to run on a CPU")
    define_quantized()
    define_experts()

    def run(tensors: list[Tensor]) -> Sequence[Tensor]:
        try:
            return _OnCpu(graph).run(*tensors, enable_io_processing=False)
        except RuntimeError as error:
            raise NotRunnable(f"it does not run on a CPU: {str(error).splitlines()[0][:200]}") from error

    with _ShortSums():
        check_piece(Candidate(piece, sizes, guards, (), run), _CPU, _TERMS)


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
        if name in _PRODUCTS:
            place, dim = _PRODUCTS[name]
            left, right = args[place : place + 2]
            if left.shape[-1] > _TERMS:
                args[place : place + 2] = _folded(left), right.narrow(dim, 0, _TERMS)
        if name in _LINEARS and args[0].shape[-1] > _TERMS:
            x, weight, format = args[:3]
            if format:
                weight = first_columns(weight, format, _TERMS, has_experts=name == "aotc::expert_linear")
            else:
                weight = [weight[0].narrow(-2 if args[-1] else -1, 0, _TERMS)]
            args[:2] = _folded(x), weight
        if name == "aotc::wide_linear":
            return args[0] @ args[1].float().T
        if name == "aotc::wide_rows":
            return args[1][args[0].flatten()]
        return func(*args, **kwargs or {})


def _folded(x: Tensor) -> Tensor:
    if x.shape[-1] <= _TERMS:
        return x
    return functional.pad(x, (0, -x.shape[-1] % _TERMS)).unflatten(-1, (-1, _TERMS)).sum(-2)


class _OnCpu(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: _CPU, (args, dict(kwargs)))
        if target is not LAUNCH:
            return target(*args, **kwargs)
        kernel, arguments = kernel_and_arguments(kwargs)
        if kernel not in _KERNELS:
            raise NotRunnable(f"the kernel {kernel} has no stand-in for a CPU")
        return _KERNELS[kernel](**arguments)


def _products(x: Tensor, given: dict[str, Any], ids: Tensor | None) -> Tensor:
    """Each row of `x` times its expert's weight, scaled. `given` holds a kernel's arguments."""
    weight = given["weight"].view(-1, given["N"], given["K"])[..., :_TERMS]
    ids = torch.zeros(len(x), dtype=torch.int64) if ids is None else ids
    rows, out = _folded(x).repeat_interleave(given["FAN"], 0), x.new_empty(len(ids), given["N"])
    for expert in ids.unique().tolist():
        out[ids == expert] = rows[ids == expert] @ weight[expert].float().T
    return out * given["scale"].view(weight.shape[:2])[ids] if given["SCALED"] else out


def _row_products(**given: Any) -> None:
    x = given["x"].view(-1, given["K"]).float()
    if given["NORMED"]:
        x = functional.rms_norm(x, (given["K"],), given["gain"].float(), given["EPSILON"])
    result = _products(x, given, given["ids"] if given["ROUTED"] else None)
    if given["BIASED"]:
        result += given["bias"]
    if given["GATE"]:
        gate, value = result.chunk(2, -1)
        opened = functional.silu(gate) if given["GATE"] == 1 else functional.gelu(gate, approximate="tanh")
        result = opened * value
    if given["ADDED"]:
        result += given["added"]
    given["out"].copy_(result.flatten())


def _group_pairs(ids: Tensor, order: Tensor, bounds: Tensor, **given: Any) -> None:
    counts = ids.bincount(minlength=len(bounds) // 2)
    order.copy_(ids.argsort(stable=True))
    bounds.copy_(torch.stack([counts.cumsum(0) - counts, counts.cumsum(0)], 1).flatten())


def _tile_products(**given: Any) -> None:
    ids = None
    if given["ROUTED"]:
        start, stop = given["bounds"].view(-1, 2).T
        ids = torch.repeat_interleave((stop - start).long())[given["order"].argsort()]
    given["out"].copy_(_products(given["x"].view(-1, given["K"]).float(), given, ids).flatten())


_KERNELS: dict[str, Callable[..., None]] = {
    "row_products": _row_products,
    "group_pairs": _group_pairs,
    "tile_products": _tile_products,
}
