"""Says where each element of a tensor comes from, through the ops that only move elements about.

The moves are run on tensors whose elements are all different numbers. That takes a few tokens, and speaks for
any number of them in a graph whose tokens were proved to stay apart.
"""

import math
from collections.abc import Iterable, Mapping

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.operators import base_name
from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Arg, Op, Ref, Sym, map_leaves, tensors_read
from aotc.ops.dispatch import find_op

_MOVES = {"reshape", "slice", "narrow", "select", "transpose", "permute", "expand", "repeat", "cat", "stack"}
# These give their input back if they keep its type, whatever their other arguments.
_COPIES = {"clone", "contiguous", "to"}
TOKENS = 3


def sources(graph: Graph, makers: Mapping[str, Op], names: Iterable[str]) -> list[str]:
    """The tensors that `names` are moved from, and that no move made."""
    found = []
    for name in names:
        is_moved = _is_move(graph, makers, name)
        found += sources(graph, makers, tensors_read(makers[name])) if is_moved else [name]
    return list(dict.fromkeys(found))


def number_elements(graph: Graph, makers: Mapping[str, Op], names: Iterable[str]) -> dict[str, torch.Tensor]:
    """`names` and every tensor back to their sources, with a number in the place of each element.

    Two elements have the same number if they are copies of one element of a source.
    """
    numbered: dict[str, torch.Tensor] = {}
    count = 0
    for name in sources(graph, makers, names := list(names)):
        shape = [_size(size) for size in graph.shape(name)]
        numbered[name] = torch.arange(count, count := count + math.prod(shape), device="cpu").view(shape)

    def resolve(arg: Arg) -> object:
        if isinstance(arg, Ref):
            return value(arg.name)
        return _size(arg.expr) if isinstance(arg, Sym) else arg

    def value(name: str) -> torch.Tensor:
        if name not in numbered:
            op = makers[name]
            if base_name(op) in _COPIES:
                numbered[name] = value(tensors_read(op)[0])
            else:
                options = {key: map_leaves(arg, resolve) for key, arg in op.kwargs.items()}
                numbered[name] = find_op(op.op)(*map_leaves(op.args, resolve), **options)
        return numbered[name]

    for name in names:
        value(name)
    return numbered


def _is_move(graph: Graph, makers: Mapping[str, Op], name: str) -> bool:
    op = makers.get(name)
    if op is None or base_name(op) not in _MOVES | _COPIES:
        return False
    return all(graph.types[each].dtype == graph.types[name].dtype for each in tensors_read(op))


def _size(expr: Expr) -> int:
    return int(evaluate(expr, dict.fromkeys(symbols(expr), TOKENS)))
