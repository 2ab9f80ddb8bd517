"""Finds the torch operators and constants that a plan names, and names them for a plan."""

import re
from typing import Any

import torch

from aotc.compat.private_torch import OpOverload
from aotc.errors import Error
from aotc.ir.plan import Const

_OPERATOR = re.compile(r"(?!__)(\w+)\.(\w+)\.(\w+)")
_KINDS: dict[Any, type] = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def find_op(name: str) -> OpOverload:
    """The operator called `name`, such as `aten.add.Tensor`."""
    match = _OPERATOR.fullmatch(name)
    found: object = torch.ops
    for part in match.groups() if match else ():
        found = getattr(found, part, None)
    if not isinstance(found, OpOverload):
        raise Error(
            f"the operator {name.removesuffix('.default').replace('.', '::', 1)} is not registered",
            "import the module that defines it before you load or attach",
        )
    return found


def dtype_name(dtype: torch.dtype) -> str:
    """`float32` for `torch.float32`."""
    return str(dtype).removeprefix("torch.")


def find_dtype(name: str) -> torch.dtype:
    """`torch.float32` for `float32`."""
    return constant(Const("dtype", name), torch.device("cpu"))


def constant(const: Const, device: torch.device) -> Any:
    """The value of `const` in a program that runs on `device`."""
    if const.kind == "device":
        return device if const.name == "target" else torch.device("cpu")
    if const.kind in ("float", "complex"):
        return float(const.name) if const.kind == "float" else complex(const.name)
    value = vars(torch).get(const.name)
    if not isinstance(value, _KINDS[const.kind]):
        raise Error(f"torch {torch.__version__} has no {const.kind} called {const.name}")
    return value


def as_const(value: object) -> Const | None:
    """The `Const` for a dtype, layout or memory format, and `None` for anything else."""
    for kind, cls in _KINDS.items():
        if isinstance(value, cls):
            return Const(kind, str(value).removeprefix("torch."))
    return None
