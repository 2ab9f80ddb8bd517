"""Operators that torch's own kernels work out in a wider type than Inductor would."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from aotc.compat.private_torch import OpOverload, schema_of
from aotc.ops.dispatch import find_op

_VARIANCES = ("var", "std", "var_mean", "std_mean")
# With a 16-bit tensor, these take a number as it is. The others round it to 16 bits first.
_EXACT_NUMBERS = {"cpu": ("mul", "div"), "cuda": ("mul", "div", "add", "sub")}


def lowerings(device: str) -> dict[str, Callable[..., Tensor | list[Tensor]]]:
    """What stands in for each such operator on this kind of device."""
    found: dict[str, Callable[..., Tensor | list[Tensor]]] = {}
    for name, suffix, form in itertools.product(_EXACT_NUMBERS[device], ("", "_"), ("Tensor", "Scalar")):
        full = f"aten.{name}{suffix}.{form}"
        found[full] = partial(_with_exact_number, find_op(full))
    if device == "cpu":
        for name, form in itertools.product(_VARIANCES, ("default", "dim", "correction")):
            found[f"aten.{name}.{form}"] = partial(_in_float64, find_op(f"aten.{name}.{form}"))
    return found


def _with_exact_number(
    operator: OpOverload, x: Tensor | float, other: Tensor | float, *args: object, **kwargs: object
) -> Tensor:
    if (
        isinstance(other, Tensor)
        or not isinstance(x, Tensor)
        or x.dtype not in (torch.float16, torch.bfloat16)
    ):
        return operator(x, other, *args, **kwargs)
    result = operator(x.float(), other, *args, **kwargs).to(x.dtype)
    return x.copy_(result) if schema_of(operator).is_mutable else result


def _in_float64(operator: OpOverload, x: Tensor, *args: object, **kwargs: object) -> Tensor | list[Tensor]:
    """Squares in float32 overflow, or vanish."""
    if not x.is_floating_point():
        return operator(x, *args, **kwargs)
    result = operator(x.to(torch.float64), *args, **kwargs)
    return result.to(x.dtype) if isinstance(result, Tensor) else [each.to(x.dtype) for each in result]
