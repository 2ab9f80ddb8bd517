"""Remembers arithmetic on symbolic sizes, which a fake tensor repeats for each of its strides and checks.

An expression is looked up by its identity, since sympy hashes and compares slowly. Each entry holds the
expressions that it is for, so that no other can take their ids.
"""

import weakref
from collections.abc import Callable
from typing import Any

from sympy import Integer
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from aotc.compat.patches import Patch

# The result of each depends on nothing but its operands, and on which symbols have been replaced.
_PURE = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
_KNOWN = weakref.WeakKeyDictionary[ShapeEnv, tuple[int, dict[object, Any]]]()


def _known(shape_env: ShapeEnv) -> dict[object, Any]:
    """What has been worked out since `shape_env` last learned something."""
    found = _KNOWN.get(shape_env)
    if found is None or found[0] != shape_env._version_counter:
        found = _KNOWN[shape_env] = shape_env._version_counter, {}
    return found[1]


def _remembering(compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def operate(left: Any, right: Any) -> Any:
        is_plain = type(right) is SymNode and type(left._hint) is int and type(right._hint) is int
        # In a proxy mode, each operation becomes a node of the graph.
        if not is_plain or get_proxy_mode():
            return compute(left, right)
        known, key = _known(left.shape_env), (compute, _identity(left), _identity(right))
        if found := known.get(key):
            # A tracer tells nodes apart by identity, so each result is a new one.
            result = SymNode.__new__(SymNode)
            vars(result).update(found[0], shape_env=left.shape_env)
        else:
            result = compute(left, right)
            known[key] = vars(result) | {"shape_env": None}, left._expr, right._expr
        return result

    return operate


def _identity(node: Any) -> object:
    expr = node._expr
    return (
        (expr.p, node._hint)
        if isinstance(expr, Integer)
        else (id(expr), node._hint, node._optimized_summation)
    )


def _as_int(convert: Callable[[Any], int | None]) -> Callable[[Any], int | None]:
    def as_int(node: Any) -> int | None:
        expr = node._expr
        if isinstance(expr, Integer):
            return int(expr)
        known = _known(node.shape_env)
        if id(expr) not in known:
            known[id(expr)] = convert(node), expr
        return known[id(expr)][0]

    return as_int


_REPEATED = "a fifth of a trace with dynamic sizes goes on sums and products that were worked out before"
QUICK_SIZES = (
    *[Patch(f"torch.fx.experimental.sym_node:SymNode._{name}", _REPEATED, _remembering) for name in _PURE],
    Patch("torch.fx.experimental.sym_node:SymNode.maybe_as_int", _REPEATED, _as_int),
)
