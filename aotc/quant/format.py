"""What a weight format says about itself. `aotc.recipes.weight_formats` has the table of them."""

import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from aotc.errors import Error
from aotc.quant.layout import PackedLayout, read_key
from aotc.recipes.weight_formats import FORMATS

_FAMILY = "aotc.quant.family:layout_format"


class PackedTensor(NamedTuple):
    """One of the tensors that hold a packed weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightFormat:
    """One way to store the `[outputs, inputs]` matrix of a linear layer, or of one expert.

    - `tensors(outputs, inputs)` lists the tensors that hold it. The first has a row for each output.
    - `pack(weight)` makes those of a float32 matrix, which it must not change.
    - `dequantize(*tensors)` gives the matrix that they stand for. Columns of padding at its end are ignored.
      It is the reference, `-O0` runs it, and it is compiled wherever the format has no kernel.
    - `tolerance` is the relative distance from the unquantized model's results that `verify` allows.
    - `column_step`, if set, says that the tensors may be sliced and joined. Each row is then packed by
      itself, into the same row of every tensor. And the first columns of a weight, in multiples of this
      step, are held by the first columns of each tensor.
    - `kernels` names the format's code for `cpu` and for `cuda`, as `module:name`. What each must be is in
      `aotc.compiler.backend.linears`.
    - `tied_head`, if set, is the format in which an output head that is tied to the embedding is copied.
    - `layout` is set for the formats of `aotc.quant.family`, whose keys need no entry in the table.
    """

    tensors: Callable[[int, int], Sequence[PackedTensor]]
    pack: Callable[[Tensor], Sequence[Tensor]]
    dequantize: Callable[..., Tensor]
    tolerance: float
    column_step: int | None = None
    kernels: Mapping[str, str] = field(default_factory=dict)
    tied_head: str | None = None
    layout: PackedLayout | None = None


def find_format(name: str) -> WeightFormat:
    """The format that an option or a bundle names."""
    if name in FORMATS:
        return _imported(FORMATS[name])
    return _family_member(name)


@functools.cache
def _family_member(name: str) -> WeightFormat:
    layout = read_key(name)
    if layout is None:
        raise Error(
            f"this aotc has no weight format called {name!r:.80}",
            "use the release of aotc that built the bundle, or build again with this one",
        )
    return pkgutil.resolve_name(_FAMILY)(layout)


@functools.cache
def _imported(place: str) -> WeightFormat:
    return pkgutil.resolve_name(place)
