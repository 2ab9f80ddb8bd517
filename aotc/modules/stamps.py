# mypy: ignore-errors
"""Quick proofs that many dicts or tensors are unchanged. They call private C++ of torch's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

_DICT_VERSION = torch._C._dynamo.guards.dict_version


def dict_versions(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    """A number for each dict, which changes whenever the dict is written to."""
    return list(map(_DICT_VERSION, dicts))


def tensors_stamp(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """A function that is true only while each tensor has its present address, dtype, shape and strides."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return lambda: guards.check(*tensors) and list(map(torch.Tensor.data_ptr, tensors)) == addresses


def with_stamp(stamp: Callable[[], Callable[[], bool]], check: Callable[[], bool]) -> Callable[[], bool]:
    """`check`, skipped while a `stamp` holds. A stamp also fails for changes that do not matter."""
    holds: Callable[[], bool] | None = None

    def unchanged() -> bool:
        nonlocal holds
        if holds and holds():
            return True
        # Taken first, so that a change made during the check is seen by the next call.
        fresh = stamp()
        if not check():
            return False
        holds = fresh
        return True

    return unchanged
