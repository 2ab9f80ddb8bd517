"""Operators whose compiled code is wrong for inputs that a random check seldom draws. They become cuts."""

from collections.abc import Mapping

from aotc.compiler.operators import base_name, named_arguments
from aotc.ir.plan import Op, TensorType, tensors_read, writes

# Inductor rounds a quotient before its floor, so 1 // 0.1 is 10 and the remainder of a timestamp is noise.
_FLOAT_DIVISIONS = {"floor_divide", "remainder"}
# Its formulas for these overflow where the result is finite, or lose a small result altogether.
_HYPERBOLIC = {"sinh", "cosh", "asinh", "acosh", "atanh", "arcsinh", "arccosh", "arctanh"}
# Its vector code takes the unused lanes of 8-bit integers for zeros.
_EXTREMES = {"min", "max", "amin", "amax", "aminmax", "argmin", "argmax"}


def is_inexact(op: Op, types: Mapping[str, TensorType]) -> bool:
    """Whether torch's own kernel must run `op`."""
    name = base_name(op).removesuffix("_")
    if name in _EXTREMES:
        return types[tensors_read(op)[0]].dtype in ("int8", "uint8")
    floors = name in ("div", "divide") and named_arguments(op).get("rounding_mode") == "floor"
    if floors or name in _FLOAT_DIVISIONS:
        return any("float" in types[each].dtype for each in (*tensors_read(op), *writes(op)))
    return name in _HYPERBOLIC
