"""Keeps compiled code to inference: refuses autocast, gradients and transforms, with the reason."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch

from aotc.compat.private_torch import active_transform
from aotc.errors import InputMismatch
from aotc.modules.containers import map_tensors

_DETACH = "run under torch.no_grad(), or use the eager module to train"


def refuse_autocast(device: torch.device) -> None:
    """Raises if autocast would have changed the eager result."""
    if torch.is_autocast_enabled(device.type):
        raise InputMismatch(
            "autocast is on, but a bundle runs in the dtype that it was built for",
            "call the model outside torch.autocast",
        )


def refuse_transforms() -> None:
    """Raises if something is following torch's operators, as it cannot see into compiled code."""
    if transform := active_transform():
        raise InputMismatch(
            f"the model is called under {transform}, which cannot see into compiled code",
            "call aotc.detach(model) first",
        )


def needing_gradient(value: object) -> list[torch.Tensor]:
    """The tensors in `value` that autograd follows."""
    found: list[torch.Tensor] = []
    map_tensors(value, found.append)
    return [tensor for tensor in found if tensor.requires_grad]


def refuse_gradient(arguments: Mapping[str, object]) -> None:
    """Raises if the caller wants a gradient for an argument."""
    for name, value in arguments.items() if torch.is_grad_enabled() else ():
        if needing_gradient(value):
            raise InputMismatch(f"{name} requires grad, and compiled code computes no gradient", _DETACH)


def refuse_backward(result: object, arguments: object, weights: Iterable[torch.Tensor]) -> Any:
    """`result`, made to raise in a backward pass if eager's would have reached an argument or a weight there.

    Parameters require grad by default, so that alone is no sign that a gradient is wanted.
    """
    given = list(weights)
    map_tensors(arguments, given.append)
    source = next((tensor for tensor in given if tensor.requires_grad), None)
    if source is None:
        return result
    # A tensor that is returned as it came, or returned twice, stays one object.
    guarded = dict(zip(map(id, given), given, strict=True))

    def guard(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in guarded:
            guarded[id(tensor)] = (
                _NoBackward.apply(source, [tensor]) if tensor.is_floating_point() else tensor
            )
        return guarded[id(tensor)]

    return map_tensors(result, guard)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, source: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        # Passed in a list, or autograd would make the result a view that cannot be changed in place.
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: object, *gradients: torch.Tensor) -> NoReturn:
        raise InputMismatch("a gradient is wanted through compiled code, which computes none", _DETACH)
