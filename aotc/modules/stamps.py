"""Quick proofs that many dicts or tensors are unchanged."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from aotc.compat.private_torch import dict_version, tensors_guard


def dict_versions(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    """A number for each dict, which changes whenever the dict is written to."""
    return list(map(dict_version, dicts))


def tensors_stamp(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """A function that is true only while each tensor has its present address, dtype, shape and strides."""
    is_alike = tensors_guard(tensors)
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    return lambda: is_alike(*tensors) and list(map(torch.Tensor.data_ptr, tensors)) == addresses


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
