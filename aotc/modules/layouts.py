"""Describes how a tensor lies in memory, for the trace and the contract alike."""

from collections.abc import Sequence


def dense_strides(shape: Sequence[int], order: Sequence[int] = ()) -> tuple[int, ...]:
    """The strides of a tensor with no gaps, whose dimensions lie in this order, or else in their own."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """A tensor's dimensions from outermost in memory to innermost, or nothing if that is their own order."""
    # Of two with one stride, a dimension of size 1 is the inner.
    order = sorted(range(len(shape)), key=lambda dim: (-strides[dim], shape[dim] == 1))
    return () if dense_strides(shape, order) == dense_strides(shape) else tuple(order)
