"""Checks what a trace assumed of tensors besides their types: layout, identity and attributes."""

from collections.abc import Mapping

import torch

from aotc.ir.plan import Assumption
from aotc.modules.layouts import dense_strides
from aotc.runtime.execute.steps import Values, argument_at


def objection(assumption: Assumption, tensors: Values, paths: Mapping[str, str]) -> str | None:
    """Why `assumption` does not hold for `tensors`, if it does not. `paths` are their names for a message."""
    kind, other = assumption.kind, assumption.other
    if kind == "no_grad":
        return (
            "gradients are on, and the forward asks whether a tensor needs one"
            if torch.is_grad_enabled()
            else None
        )
    if kind == "inherited":
        return _instance_attribute(assumption.tensor.split("/"), other, tensors)
    tensor, path = tensors[assumption.tensor], paths[assumption.tensor]
    if kind == "layout" and tensor.stride() != dense_strides(tensor.shape, assumption.order):
        return f"what the forward does depends on the strides of {path}, which are not those that were traced"
    if kind == "distinct" and tensor is tensors[other]:
        return (
            f"the forward asks whether {path} is {paths[other]}, and was not traced with one tensor for both"
        )
    if kind == "unset" and getattr(tensor, other, False) is not False:
        return f"the forward reads {other}, which is set on {path} and was not in the trace"
    if kind == "class" and type(tensor) is not torch.Tensor:
        return f"the forward asks for the class of {path}, which is a Parameter and was not in the trace"
    return None


def _instance_attribute(place: list[str], name: str, values: Values) -> str | None:
    container = argument_at(place, values)
    held, fields = vars(container), getattr(container, "__dataclass_fields__", ())
    read = [each for each in (held if name == "__dict__" else [name]) if each in held and each not in fields]
    return (
        f"the forward reads {read[0]} in {place[0]}, which is set there and is not a field" if read else None
    )
