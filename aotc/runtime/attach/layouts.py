"""Lays a live module's filters out as compiled code reads them, and puts them back for everything else.

A private copy would miss a write through `.data`, so the parameter itself gets new memory. That is done only
while no other tensor shares the old, which would then be parted from it.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from aotc.compat.private_torch import tensors_sharing
from aotc.runtime.execute.orders import in_order, is_in_order

# The tensors on each storage that are aotc's own, by their ids. They are renewed when a weight moves.
_HANDLES: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakValueDictionary[int, torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def handle_on(tensor: torch.Tensor) -> torch.Tensor:
    """Another tensor on the same memory, which does not keep `tensor` from being laid out anew."""
    handle = tensor.detach()
    if tensor.dim() > 1:
        _HANDLES.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())[id(handle)] = handle
    return handle


class OwnLayouts:
    """The layouts of the parameters that one module holds itself. Once it `is_settled`, they stay."""

    def __init__(self, owner: Any) -> None:
        self._owner, self.is_settled = owner, False
        self._changed: dict[str, Sequence[int]] = {}

    def note(self, name: str, order: Sequence[int]) -> None:
        """Says that a contiguous parameter has been put in this order."""
        self._changed[name] = order
        # safetensors saves only contiguous tensors, and a write to a state dict must reach the module.
        vars(self._owner)["state_dict"] = self._state_dict

    def restore(self) -> None:
        """Makes those parameters contiguous again, if they can move. Compiled code may change them back."""
        changed, self._changed = self._changed, {}
        if not changed:
            return
        if vars(self._owner).get("state_dict") == self._state_dict:
            del vars(self._owner)["state_dict"]
        for name, parameter in self._owner.named_parameters(recurse=False):
            order = changed.get(name)
            if order and parameter.dim() == len(order) and is_in_order(parameter, order):
                if _can_move(parameter):
                    _move(parameter, range(len(order)))
                else:
                    self._changed[name] = order

    def settle(self) -> None:
        """Restores for good all that the module holds, at any depth, since Python is about to use it."""
        if self.is_settled:
            return
        for module in self._owner.modules() if isinstance(self._owner, torch.nn.Module) else ():
            if layouts := layouts_of(module):
                layouts.is_settled = True
                layouts.restore()
        self.is_settled = True

    def _state_dict(self, *args: object, **kwargs: object) -> Any:
        self.restore()
        for name, order in list(self._changed.items()):
            self.note(name, order)
        return type(self._owner).state_dict(self._owner, *args, **kwargs)


def lay_out(target: object, orders: Mapping[torch.Tensor, Sequence[int]]) -> Callable[[], bool] | None:
    """Puts each of these parameters of `target` in its order.

    If one must wait for another tensor to let go of its memory, the result says when that has happened.
    """
    holders: dict[torch.Tensor, list[tuple[torch.nn.Module, str]]] = {}
    for module in target.modules() if orders and isinstance(target, torch.nn.Module) else ():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            # A fused optimizer takes a parameter and its gradient to lie in memory in the same order.
            if parameter in orders and parameter.is_contiguous() and parameter.grad is None:
                holders.setdefault(parameter, []).append((module, name))
    waiting = None
    for weight, places in holders.items():
        keepers = [(layouts, name) for module, name in places if (layouts := _open_layouts(module))]
        if len(keepers) < len(places) or is_in_order(weight, orders[weight]):
            continue
        if not _can_move(weight):
            waiting = weight
            continue
        _move(weight, orders[weight])
        for layouts, name in keepers:
            layouts.note(name, orders[weight])
    return None if waiting is None else lambda: _can_move(waiting)


def layouts_of(module: torch.nn.Module) -> OwnLayouts | None:
    """Those that the stand-in for a module's forward keeps, if it has one."""
    layouts = getattr(vars(module).get("forward"), "layouts", None)
    return layouts if isinstance(layouts, OwnLayouts) else None


def _open_layouts(module: torch.nn.Module) -> OwnLayouts | None:
    """A module's layouts, if they may change, and it can be told when they are needed back."""
    layouts, wrapper = layouts_of(module), vars(module).get("state_dict")
    is_open = layouts and not layouts.is_settled and getattr(wrapper, "__self__", wrapper) in (None, layouts)
    return layouts if is_open else None


def _can_move(parameter: torch.Tensor) -> bool:
    """Whether nothing else can reach the memory: no tensor, array, mapped file or other process."""
    storage = parameter.untyped_storage()
    if not storage.resizable() or (parameter.is_cpu and storage.is_shared()):
        return False
    return tensors_sharing(storage) == 1 + len(_HANDLES.get(storage, ()))


def _move(parameter: torch.Tensor, order: Sequence[int]) -> None:
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = in_order(parameter.detach(), order)
