"""A call that a build is asked for, and ways to copy and read its arguments whatever holds them."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from aotc.modules.containers import item_path, open_container
from aotc.modules.values import is_library

# A view keeps its strides in a copy, unless it spans this many times more memory than it has elements.
_SPARSEST = 8


@dataclass(frozen=True)
class Modes:
    """What a caller has set around a call. `autocast` has the dtype for each device on which it is on."""

    grad: bool = False
    inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def now(cls) -> "Modes":
        """This thread's modes."""
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextlib.contextmanager
    def set(self) -> Iterator[None]:
        """Puts this thread in these modes for a while."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield


@dataclass(eq=False)
class Call:
    """An outermost call of the module at `place`. The other fields are for one that was recorded.

    It stands for `count` real calls, and `digest` is all that a bundle keeps of it. `rewind` puts the
    module as the call found it. It is `differentiated` if a backward pass went through its result.
    One that `is_shared` changes nothing in a module that other threads may be changing.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: str = ""
    modes: Modes = field(default_factory=Modes)
    count: int = 1
    digest: str = ""
    rewind: Callable[[], None] = lambda: None
    differentiated: bool = False
    is_shared: bool = False


def leaves(value: object, path: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What `value` holds, with its path. Each container or object that is looked into gives its class."""
    cls = type(value)
    items: Iterable[tuple[str, object]]
    if opened := open_container(value):
        keys = opened[1] or range(len(opened[2]))
        items = zip([item_path(path, key) for key in keys], opened[2], strict=True)
    elif isinstance(value, Mapping):
        items = [(item_path(path, key), item) for key, item in value.items()]
    elif _is_opaque(value):
        yield path, value
        return
    else:
        items = [(f"{path}.{name}", item) for name, item in vars(value).items()]
    yield path, cls
    for place, item in () if id(value) in outer else items:
        yield from leaves(item, place, (*outer, id(value)))


def _is_opaque(value: object) -> bool:
    cls = type(value)
    is_code = callable(value) or isinstance(value, torch.Tensor)
    return is_code or is_library(cls.__module__) or not cls.__dictoffset__


def copied(values: Iterable[object], shared: Iterable[object]) -> list[Any]:
    """Deep copies of `values`, in which the `shared` objects stay themselves, as does what has no copy."""
    memo: dict[int, Any] = {id(each): each for each in shared}
    with torch.inference_mode(False), torch.no_grad(), _CopyingTensors():
        return [_copy(value, memo) for value in values]


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    if type(value) is object or callable(value):
        return value
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # It holds a lock, a file or the like, and an object may raise what it likes.
        for unfinished in set(list(memo)[known:]) - {id(memo)}:
            del memo[unfinished]
    if type(value) is dict:
        return {key: _copy(item, memo) for key, item in value.items()}
    return type(value)(_copy(item, memo) for item in value) if type(value) in (tuple, list) else value


class _CopyingTensors(TorchFunctionMode):
    """torch's deep copy refuses a tensor that autograd made, and copies all the data set behind a view."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **kwargs or {})
        tensor = args[0].detach()
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            span = 1 + sum(
                (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            if 0 < span <= _SPARSEST * tensor.numel():
                memory = tensor.as_strided((span,), (1,)).clone()
                tensor = memory.as_strided(tensor.shape, tensor.stride()).detach()
                return tensor.requires_grad_(args[0].requires_grad)
        return tensor.clone().requires_grad_(args[0].requires_grad)
