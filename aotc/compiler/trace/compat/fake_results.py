"""Runs operators on fake tensors of fixed sizes, and remembers the layout of each result.

A deep model makes the same few calls thousands of times, and torch's own cache is much slower.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from aotc.compat.private_torch import OpOverload, TorchDispatchMode, schema_of

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _Result(NamedTuple):
    """A result that `is_view` shares the memory of the one tensor among the arguments."""

    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_view: bool


class FakeResults(TorchDispatchMode):
    """A mode that gives what torch would, sooner. A subclass calls `run`."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, _Result] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        return self.run(op, args, kwargs or {})

    def run(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """`op(*args, **kwargs)`. Only a call that makes one fake tensor and changes nothing is remembered."""
        tensors: list[torch.Tensor] = []
        key = op, _key(args, tensors), _key([*kwargs.items()], tensors)
        fakes = [each for each in tensors if isinstance(each, FakeTensor)]
        # torch works out the value of a small fake tensor that was made from constants.
        if not fakes or any(each.constant is not None for each in fakes):
            return op(*args, **kwargs)
        if known := self._known.get(key):
            return FakeTensor(fakes[0].fake_mode, _on_meta(known, tensors), known.device)
        result = op(*args, **kwargs)
        is_plain = isinstance(result, FakeTensor) and not result.is_conj() and not result.is_neg()
        if is_plain and not schema_of(op).is_mutable and all(result is not each for each in tensors):
            shares = [each.untyped_storage() is result.untyped_storage() for each in tensors]
            is_new = not any(shares) and not op.is_view and result.storage_offset() == 0
            if is_new or shares == [True]:
                layout = result.shape, result.stride(), int(result.storage_offset())
                self._known[key] = _Result(result.dtype, result.device, *layout, is_view=not is_new)
        return result


def _key(value: object, tensors: list[torch.Tensor]) -> Hashable:
    """Appends the tensors in `value` to `tensors`. A value of an unknown kind matches no other."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        layout = value.shape, value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()
        return isinstance(value, FakeTensor), value.dtype, value.device, layout
    if isinstance(value, list | tuple):
        return tuple([_key(item, tensors) for item in value])
    return (type(value).__name__, value) if isinstance(value, _PLAIN) else object()


def _on_meta(result: _Result, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if not result.is_view:
        return torch.empty_strided(result.shape, result.stride, dtype=result.dtype, device="meta")
    view = torch.empty(0, dtype=result.dtype, device="meta")
    return view.set_(tensors[0].untyped_storage(), result.offset, result.shape, result.stride)
