"""Scalar expressions as data: sizes, guards, and arithmetic on values read from tensors.

An expression is a number, the name of a symbol, or a tuple of a function's name and its arguments,
such as `("mul", 2, "s0")`. Only the functions listed here can be named.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Expr: TypeAlias = bool | int | float | str | tuple[Any, ...]

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "if": lambda condition, then, otherwise: then if condition else otherwise,
    "int": int,
    "float": float,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "log2": math.log2,
    "sin": math.sin,
    "cos": math.cos,
    "tan": math.tan,
    "tanh": math.tanh,
    "exp": math.exp,
    "log": math.log,
    "log10": math.log10,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isfinite": math.isfinite,
    # JSON has no form for these two numbers.
    "inf": lambda: math.inf,
    "nan": lambda: math.nan,
}

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or",
}  # fmt: skip


def evaluate(
    expr: Expr, values: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] = FUNCTIONS
) -> Any:
    """The value of `expr`, given the value of each of its symbols."""
    if isinstance(expr, str):
        return values[expr]
    if isinstance(expr, tuple):
        return functions[expr[0]](*[evaluate(part, values, functions) for part in expr[1:]])
    return expr


def symbols(*exprs: Expr) -> list[str]:
    """The symbols that the expressions name, in order of first use."""
    found: list[str] = []
    for expr in exprs:
        if isinstance(expr, str):
            found.append(expr)
        elif isinstance(expr, tuple):
            found += symbols(*expr[1:])
    return list(dict.fromkeys(found))


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """`expr` with some symbols replaced, and every part that is then constant worked out."""
    if isinstance(expr, str):
        return values.get(expr, expr)
    if not isinstance(expr, tuple):
        return expr
    result = (expr[0], *[substitute(part, values) for part in expr[1:]])
    return result if symbols(result) else evaluate(result, {})


def render(expr: Expr) -> str:
    """`expr` as a person would write it."""
    if not isinstance(expr, tuple):
        return str(expr)
    if expr[0] not in _INFIX:
        return f"{expr[0]}({', '.join(render(part) for part in expr[1:])})"
    parts = [f"({render(p)})" if isinstance(p, tuple) and p[0] in _INFIX else render(p) for p in expr[1:]]
    return f" {_INFIX[expr[0]]} ".join(parts)
