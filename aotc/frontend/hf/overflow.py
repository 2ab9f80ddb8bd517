"""Makes traceable the layers that, in float16, clamp their values only if one of them has overflowed.

BART and its kin ask that in Python, which a trace cannot follow. Here they always take the branch, and its
clamp asks the same question with tensors.
"""

import inspect
import re
from types import FunctionType, ModuleType

import torch

_RESCUE = re.compile(
    r"if (\w+)\.dtype == torch\.float16 and [^:]*torch\.is(?:finite|inf)\(\1\)[^:]*:\s+clamp_value = .*\s+"
    r"\1 = torch\.clamp\(\1, min=-clamp_value, max=clamp_value\)"
)
_REPLACED = re.compile(r"torch\.(isfinite|isinf|isnan|clamp)\b")


class _Overflowed:
    """What `isfinite` or `isinf` says of a tensor that has overflowed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        pass

    def all(self) -> bool:
        return False

    def any(self) -> bool:
        return True


def _clamp(tensor: torch.Tensor, min: float, max: float) -> torch.Tensor:
    return torch.where(tensor.isfinite().all(), tensor, tensor.clamp(min, max))


def unbranch_overflow(model: torch.nn.Module) -> None:
    """Gives each such layer of `model` a copy of its `forward`, with other functions for that branch."""
    stand_in = ModuleType("torch")
    vars(stand_in).update(vars(torch), isfinite=_Overflowed, isinf=_Overflowed, clamp=_clamp)
    classes = {type(module) for module in model.modules()}
    rewritten = {cls: _with_torch(cls, stand_in) for cls in classes if _only_rescues(cls)}
    for module in model.modules():
        module.__class__ = rewritten.get(type(module), type(module))


def _only_rescues(cls: type[torch.nn.Module]) -> bool:
    """Whether `forward` has that branch, no decorator, and no other use of the branch's functions."""
    rest, count = _RESCUE.subn("", inspect.getsource(cls.forward))
    return count > 0 and rest.lstrip().startswith("def ") and not _REPLACED.search(rest)


def _with_torch(cls: type[torch.nn.Module], stand_in: ModuleType) -> type[torch.nn.Module]:
    # Less transformers' wrapper for gradient checkpointing.
    plain = inspect.unwrap(cls.forward)
    scope = plain.__globals__ | {"torch": stand_in}
    # Given a module's name, Dynamo would read that module's globals and not these.
    del scope["__name__"]
    forward = FunctionType(plain.__code__, scope, plain.__name__, plain.__defaults__, plain.__closure__)
    forward.__kwdefaults__, forward.__module__ = plain.__kwdefaults__, plain.__module__
    return type(cls.__name__, (cls,), {"forward": forward})
