"""Describes all that a layer's code can learn from the layer itself, and finds which of it the code uses."""

import collections
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from aotc.compat.private_torch import is_fake
from aotc.modules.values import tensor_digest

# The path of a module within a layer, and the name of one of its attributes.
Attribute: TypeAlias = tuple[str, str]

_SCALARS = (int, float, str)


@dataclass(frozen=True)
class LayerState:
    """A layer's attributes that are numbers or strings, and its `structure`, which is everything else.

    The structure has the classes of its modules and the types of its weights, but not the weights' values.
    """

    structure: Hashable
    scalars: dict[Attribute, str]


def state_of(layer: nn.Module) -> LayerState:
    """An object of a kind that this does not know equals only itself."""
    modules = dict(layer.named_modules(remove_duplicate=False))
    places = {id(each): path for path, each in (*modules.items(), *weights_of(layer))}

    def describe(value: Any) -> object:
        if id(value) in places:
            return places[id(value)], type(value), layout_of(value) if isinstance(value, Tensor) else None
        if isinstance(value, Tensor) and not is_fake(value):
            return layout_of(value), tensor_digest(value)
        if isinstance(value, nn.Module) and not any(weights_of(value)):
            # The `kernels` package gives each layer such a module of its own, outside its children.
            places[id(value)] = f"#{len(places)}"
            return type(value), describe(vars(value))
        if type(value) is partial:
            return partial, describe(value.func), describe(value.args), describe(value.keywords)
        if type(value) is MethodType:
            return MethodType, describe(value.__func__), describe(value.__self__)
        if type(value) in (dict, collections.OrderedDict):
            return type(value), *[(describe(key), describe(item)) for key, item in value.items()]
        if type(value) in (tuple, list, set, frozenset, torch.Size):
            return type(value), *map(describe, value)
        return type(value), repr(value) if type(value) in _SCALARS else id(value)

    values = {(path, name): value for path, each in modules.items() for name, value in vars(each).items()}
    scalars = {at: repr(value) for at, value in values.items() if type(value) in _SCALARS}
    rest = [(at, type(value) if at in scalars else describe(value)) for at, value in values.items()]
    return LayerState((*map(type, modules.values()), *rest), scalars)


def weights_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and the buffers, under each name that they have."""
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def layout_of(tensor: Tensor) -> Hashable:
    """What code can learn of a tensor without its values."""
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def uses(layer: nn.Module, attribute: Attribute, run: Callable[[], object]) -> bool:
    """Whether `run` does more with an attribute than pass it on, as it may a layer's index to no cache."""
    path, name = attribute
    held = vars(layer.get_submodule(path))
    value, held[name] = held[name], _Untouchable()
    try:
        run()
    except (_Touched, Exception):  # native code may refuse the object without calling any of its methods
        return True
    finally:
        held[name] = value
    return False


class _Touched(BaseException):
    """No `Exception`, so that the model's own handlers let it pass."""


def _touch(*args: object) -> NoReturn:
    raise _Touched


_METHODS = {name for cls in _SCALARS for name, member in vars(cls).items() if callable(member)} - {"__new__"}
_Untouchable = type("_Untouchable", (), dict.fromkeys(_METHODS | {"__getattribute__"}, _touch))
