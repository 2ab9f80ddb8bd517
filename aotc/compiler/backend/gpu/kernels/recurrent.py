"""Makes the launchers of a recurrent layer's kernels. `layers/recurrent_kernels.py` calls the results.

A layer's kernel file has two functions, which take the operator's tensors and then the states of all slots.
`decode` also takes each row's slot. `prefill` also takes spans and their tiles, and leaves other rows of its
result unwritten. Either is a first row, a number of rows that may be 0, the number of tokens that the
sequence has had, and its slot. A sequence that has had none must not read its slot, which may hold NaN.
"""

import pkgutil
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels import Launcher
from aotc.ir.plan import TensorType
from aotc.layers.recurrent_kernels import ROWS, RecurrentSite


def decode(site: RecurrentSite) -> Launcher:
    """Advances each sequence by one token."""
    return _launcher(site, "decode", slots=TensorType((ROWS,), "int64"))


def prefill(site: RecurrentSite) -> Launcher:
    """Advances each sequence by the rows of its span."""
    spans, tiles = TensorType(("spans", 4), "int32"), TensorType(("tiles", 4), "int32")
    return _launcher(site, "prefill", spans=spans, tiles=tiles)


def power_of_two(size: int) -> int:
    """The next size that `tl.arange` takes."""
    return 1 << (size - 1).bit_length()


def blocks_for(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return (size + block - 1) // block


@triton.jit
def find_span(spans, number, DECODE: tl.constexpr):
    # A span's or a tile's first row, its length, whether it has a state, and its slot. With DECODE, `spans`
    # holds only the slot of each row.
    if DECODE:
        row = number
        length = number * 0 + 1
        cached = length
        slot = tl.load(spans + number)
    else:
        row = tl.load(spans + number * 4)
        length = tl.load(spans + number * 4 + 1)
        cached = tl.load(spans + number * 4 + 2)
        slot = tl.load(spans + number * 4 + 3)
    return row.to(tl.int64), length, cached > 0, slot.to(tl.int64)


@triton.jit
def store_state(pointers, state, mask):
    # Several threads may read one element of a small state, and all must have done so before it changes.
    tl.debug_barrier()
    tl.store(pointers, state, mask)


@triton.jit
def load_decays(pointers, mask):
    # Logs of decay. Nothing outlasts exp(-100), and a larger term would cost a sum its last digits.
    logs = tl.load(pointers, mask, 0.0).to(tl.float32)
    return tl.where(logs < -100.0, -100.0, logs)


@triton.jit
def sum_decays(pointers, is_row):
    # The running sum of a chunk's logs of decay, and their total.
    logs = load_decays(pointers, is_row)
    return tl.cumsum(logs, 0), tl.sum(logs, 0)


@triton.jit
def decay_between(sums, CHUNK: tl.constexpr):
    # How much of the token in each column is left at the token in each row.
    token = tl.arange(0, CHUNK)
    return tl.exp(tl.where(token[:, None] >= token[None, :], sums[:, None] - sums[None, :], float("-inf")))


class _Calling(torch.nn.Module):
    """Calls `function` with `None` in each of the places `absent`."""

    def __init__(self, function: Callable[..., torch.Tensor], absent: tuple[int, ...]) -> None:
        super().__init__()
        self.function, self.absent = function, absent

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        arguments: list[torch.Tensor | None] = list(inputs)
        for place in self.absent:
            arguments.insert(place, None)
        return (self.function(*arguments),)


def _launcher(site: RecurrentSite, role: str, **sequences: TensorType) -> Launcher:
    inputs = {f"operand_{place}": TensorType(*each) for place, each in enumerate(site.operands) if each}
    absent = tuple(place for place, each in enumerate(site.operands) if each is None)
    states = TensorType(("slots", *site.shape), site.dtype)
    module = _Calling(pkgutil.resolve_name(f"{site.module}:{role}"), absent)
    return Launcher(module, {**inputs, "states": states, **sequences})
