"""Says whether two results differ by more than rounding explains."""

import torch
from torch import Tensor

from aotc.ops.dispatch import dtype_name

# How far an element may be from the steps' result, as a share of its size plus that of a typical element.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SAMPLE = 4096
_SPREADS_ALLOWED = 4


def typical(tensor: Tensor) -> float:
    """The median size of the elements that are finite and not zero."""
    flat = tensor.flatten()
    sample = flat[:: len(flat) // _SAMPLE | 1].double().abs()
    sample = sample[sample.isfinite() & (sample > 0)]
    return float(sample.median()) if len(sample) else 0.0


def gap(actual: Tensor, expected: Tensor) -> Tensor:
    """How far apart each pair of elements is. NaN equals NaN, and is infinitely far from all else."""
    actual, expected = _as_real(actual), _as_real(expected)
    if not expected.is_floating_point():
        return (actual != expected).float()
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual - expected).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(is_same, 0)


def form_difference(actual: Tensor, expected: Tensor) -> str | None:
    """How the dtype or the shape of `actual` is wrong, if it is."""
    if (actual.dtype, actual.shape) == (expected.dtype, expected.shape):
        return None
    return f"is {_form(actual)}, and should be {_form(expected)}"


def value_difference(
    actual: Tensor, expected: Tensor, tolerance: float, spread: Tensor | None = None
) -> str | None:
    """How the values of `actual` are wrong, if they are. Integers and booleans must be equal.

    `spread` is how far each element moves when the steps before it are rounded in other ways. Where it
    moves, as at a tie, the steps have no one answer.
    """
    actual, expected = _as_real(actual), _as_real(expected)
    if torch.equal(actual, expected):
        return None
    distance = gap(actual, expected)
    allowed = torch.zeros_like(distance)
    if expected.is_floating_point():
        allowed = expected.abs().nan_to_num_(0, 0).add_(typical(expected)).mul_(tolerance)
        if spread is not None and spread.dim():
            # A few roundings can happen to leave an element alone, but not a whole row that depends on them.
            spread = spread.maximum(spread.nan_to_num(0, 0).mean(-1, keepdim=True))
    if spread is not None:
        allowed += _SPREADS_ALLOWED * spread
    wrong = (distance > allowed).flatten()
    if not wrong.any():
        return None
    first = int(wrong.byte().argmax())
    got, wanted = actual.flatten()[first].item(), expected.flatten()[first].item()
    return f"is wrong in {int(wrong.sum())} of {len(wrong)} elements, such as {got:.6g} for {wanted:.6g}"


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _form(tensor: Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
