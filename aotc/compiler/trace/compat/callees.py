"""Says what a call or an operator in a trace stands for."""

from typing import Any

import torch
from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable, VariableTracker
from torch._dynamo.variables.torch import constant_fold_functions, tracing_state_functions

_PURE = ("_assert", "_get_device_index", "get_enum", "is_complex", "is_floating_point", "promote_types")


def plain_function(callee: VariableTracker) -> Any:
    """The function that one of Dynamo's variables stands for, or `None` if it is another kind of callable."""
    if isinstance(callee, UserFunctionVariable):
        return callee.fn
    # From torch 2.13, some builtins have classes of their own.
    is_builtin = type(callee).__name__.endswith("BuiltinVariable")
    return (
        callee.as_python_constant()
        if is_builtin or isinstance(callee, TorchInGraphFunctionVariable)
        else None
    )


def operator_methods(graph: torch.fx.Graph) -> list[str]:
    """The methods of `Tensor` that the operators in a graph may stand for, as `*` does for `__mul__`."""
    operators = [node.target for node in graph.nodes if getattr(node.target, "__module__", "") == "_operator"]
    return [f"__{side}{each.__name__.rstrip('_')}__" for each in operators for side in ("", "r")]


def is_salted(value: VariableTracker) -> bool:
    """Whether this is a constant whose hash follows from a string or an address."""
    if not value.is_python_constant():
        return False
    constant = value.as_python_constant()
    return not all(
        isinstance(each, int | float) for each in (constant if type(constant) is tuple else [constant])
    )


def asks_the_process(function: Any, args: list[VariableTracker], result: VariableTracker) -> bool:
    """Whether Dynamo answered a call of torch's from the state of this process."""
    if function in tracing_state_functions() or getattr(function, "__name__", "") in _PURE:
        return False
    is_answer = result.is_python_constant() and result.as_python_constant() is not None
    return function in constant_fold_functions or (is_answer and not args)
