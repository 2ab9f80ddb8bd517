"""Keeps Python's arithmetic on numbers from sympy, which would treat it as algebra on the reals.

Each such operation is traced as an operator whose result is a new unknown. A plan works it out in Python, so
rounding, NaN, infinity and errors are Python's.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from aotc.compat.patches import Patch, around, patched
from aotc.ir.expr import FUNCTIONS
from aotc.ops.library import define

_NAMES: dict[Callable[..., Any], str] = {
    **{function: name for name, function in FUNCTIONS.items()},
    **{getattr(torch, f"sym_{name}"): name for name in ("min", "max", "int", "float")},
    **{getattr(torch, f"_sym_{name}"): name for name in ("sqrt", "log2", "sin", "cos", "tan", "tanh")},
    math.trunc: "int",
    operator.abs: "abs",
    pow: "pow",
}
_TYPES = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float, bool: bool, int: int, float: float}
_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@contextlib.contextmanager
def python_arithmetic() -> Iterator[None]:
    """While this holds, a trace has `aotc.scalar(...).item()` for each operation that sympy may get wrong."""
    define(
        "scalar(str function, ScalarType dtype, bool mixed, Scalar first, Scalar? second) -> Tensor",
        lambda function, dtype, mixed, first, second: torch.empty((), dtype=dtype, device="cpu"),
    )
    with patched([_AS_OPERATORS]):
        yield


def _create_proxy(
    create: Callable[..., torch.fx.Proxy],
    tracer: SubgraphTracer,
    kind: str,
    target: Any,
    args: Sequence[object],
    kwargs: dict[str, object],
    *more: object,
    **named: object,
) -> torch.fx.Proxy:
    name = _function_name(kind, target) if not kwargs and len(args) in (1, 2) else None
    numbers = [_number(arg) for arg in args] if name else []
    if not name or None in numbers or _is_exact(name, numbers):
        return create(tracer, kind, target, args, kwargs, *more, **named)
    types = _result_types(name, numbers)
    dtype = _DTYPES[float if float in types else int if int in types else bool]
    first, second = args[0], args[1] if len(args) == 2 else None
    operands = (name, dtype, len(types) > 1, first, second)
    held = create(tracer, "call_function", torch.ops.aotc.scalar.default, operands, {})
    wrap_fx_proxy(tracer.output_graph.current_tx, held)
    return create(tracer, "call_method", "item", (held,), {})


_AS_OPERATORS = Patch(
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy",
    "sympy would treat Python's arithmetic as algebra on the reals",
    around(_create_proxy),
)


def spelling(node: object) -> str:
    """How the number at a node of Dynamo's graph was worked out. Two that are spelt alike are equal."""
    if not isinstance(node, torch.fx.Node):
        return repr(node)
    source = node.args[0] if node.target == "item" else None
    if isinstance(source, torch.fx.Node) and source.target is torch.ops.aotc.scalar.default:
        return f"({', '.join(map(spelling, source.args))})"
    return str(node.meta["example_value"])


class FromData(Exception):
    """A number depends on the values in a tensor."""


def known_value(node: Any, numbers: Sequence[torch.Tensor]) -> Any:
    """The example's value at a node of Dynamo's graph, if it follows from sizes and these tensors alone."""
    if not isinstance(node, torch.fx.Node):
        return node
    example: Any = node.meta.get("example_value")
    if "grapharg" in node.meta and any(node.meta["grapharg"].example is each for each in numbers):
        with unset_fake_temporarily():
            return node.meta["grapharg"].example.item()
    if node.target is torch.ops.aotc.scalar.default:
        name, _, _, *operands = node.args
        return FUNCTIONS[str(name)](*[known_value(each, numbers) for each in operands if each is not None])
    if type(example) not in _TYPES:
        raise FromData
    if not free_unbacked_symbols(example):
        return example.node.hint if hasattr(example, "node") else example
    operands = [known_value(arg, numbers) for arg in node.args]
    if node.op == "call_method":
        return operands[0] if node.target == "item" else getattr(operands[0], str(node.target))(*operands[1:])
    # An operator of torch's, such as one that asks a KV cache, may give another number on each call.
    if not callable(node.target) or isinstance(node.target, OpOverload | OpOverloadPacket):
        raise FromData
    return node.target(*operands)


def _function_name(kind: str, target: Any) -> str | None:
    if kind == "call_method" and target.startswith("__"):
        return target.strip("_") if target.strip("_") in FUNCTIONS else None
    return _NAMES.get(target) if kind == "call_function" else None


def _number(arg: object) -> Any:
    value = arg.node.meta.get("example_value") if isinstance(arg, torch.fx.Proxy) else arg
    return value if type(value) in _TYPES else None


def _is_exact(name: str, numbers: Sequence[Any]) -> bool:
    """Whether sympy's result is Python's. It is then kept, since a trace reasons about sizes with it."""
    has_float = any(_TYPES[type(number)] is float for number in numbers)
    if name == "round" and len(numbers) == 2:
        return False
    if free_unbacked_symbols(numbers):
        if has_float or name == "pow":
            return False
        if name in ("floordiv", "mod"):
            divisor = numbers[1]
            return divisor > 0 if isinstance(divisor, int) else not free_unbacked_symbols(divisor)
        return float not in _result_types(name, numbers)
    if has_float and name in ("add", "sub", "mul"):
        return _keeps_operands(name, numbers)
    return not (has_float and name in ("floordiv", "mod"))


def _keeps_operands(name: str, numbers: Sequence[Any]) -> bool:
    """Whether sympy leaves each sum or product among the operands whole, and so rounded as in Python."""
    result = FUNCTIONS[name](*numbers)
    parts = result.node.expr.args if isinstance(result, torch.SymFloat) else ()
    operands = [number.node.expr for number in numbers if isinstance(number, torch.SymFloat)]
    return all(each in parts or -each in parts for each in operands if each.is_Add or each.is_Mul)


def _result_types(name: str, numbers: Sequence[Any]) -> set[type]:
    """The types that the result can have. There are two for `max(1, 0.5)` and `2 ** n`."""
    types = [_TYPES[type(number)] for number in numbers]
    if name in ("min", "max"):
        return set(types)
    if name == "pow" and float not in types:
        exponent = numbers[1]
        return {int if exponent >= 0 else float} if isinstance(exponent, int) else {int, float}
    return {type(FUNCTIONS[name](*[kind(1) for kind in types]))}
