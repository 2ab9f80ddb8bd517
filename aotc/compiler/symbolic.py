"""Turns the sympy expressions of torch's shape reasoning into the plan's own."""

import functools
from collections.abc import Mapping

import sympy
import torch

from aotc.errors import BuildError
from aotc.ir.expr import Expr
from aotc.ir.plan import Arg, Const, Sym

# By class name: most of these are private to torch, and they move between its releases.
_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or", "Not": "not",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod", "Abs": "abs",
    "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "Pow": "pow", "PowByNatural": "pow",
    "FloatPow": "pow", "ToFloat": "float", "TruncToInt": "int", "RoundToInt": "round",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "Where": "if",
    "Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le",
    "StrictGreaterThan": "gt", "GreaterThan": "ge", "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log2": "log2", "BitwiseFn_bitwise_and": "and", "BitwiseFn_bitwise_or": "or",
}  # fmt: skip
_ASSOCIATIVE = {"add", "mul", "max", "min", "and", "or"}
_UNKNOWN_SIZE = 64


def from_sympy(expr: sympy.Basic | float, names: Mapping[sympy.Basic, Expr]) -> Expr:
    """`expr` with each sympy symbol called by its name in `names`."""
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if isinstance(expr, bool | int | float):
        return expr
    if isinstance(expr, sympy.Integer):
        return int(expr)
    if isinstance(expr, sympy.Rational | sympy.Float):
        return float(expr)
    if expr in names:
        return names[expr]
    kind = type(expr).__name__
    if kind == "Identity":
        return from_sympy(expr.args[0], names)
    if kind == "Piecewise":
        *cases, (result, _) = [[from_sympy(part, names) for part in case] for case in expr.args]
        for value, condition in reversed(cases):
            result = ("if", condition, value, result)
        return result
    if kind not in _FUNCTIONS:
        raise BuildError(f"the size expression {expr} has no form in a plan")
    function, parts = _FUNCTIONS[kind], [from_sympy(part, names) for part in expr.args]
    if function in _ASSOCIATIVE:
        return functools.reduce(lambda left, right: (function, left, right), parts)
    return (function, *parts)


def number_expr(number: Arg) -> Expr:
    """An operator's numeric argument as an expression."""
    if isinstance(number, Const):
        return ("neg", ("inf",)) if number.name == "-inf" else (number.name,)
    assert isinstance(number, Sym | bool | int | float)
    return number.expr if isinstance(number, Sym) else number


def example_value(size: int | torch.SymInt) -> int:
    """A size or stride in the trace's example. A size that data decides is taken to be large."""
    if isinstance(size, int):
        return size
    if size.node.has_hint():
        return int(size.node.hint)
    return int(
        size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, sympy.Integer(_UNKNOWN_SIZE)))
    )
