"""Quick proofs that many dicts or tensors are unchanged. They call private C++ of torch's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def dicts_stamp(dicts: Iterable[dict[Any, Any]]) -> Callable[[], bool]:
    """A function that says whether nothing has been written to any of `dicts` since now."""
    version, watched = torch._C._dynamo.guards.dict_version, list(dicts)
    versions = list(map(version, watched))
    return lambda: list(map(version, watched)) == versions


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
