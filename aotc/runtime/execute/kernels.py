"""Gives layers the compiled kernels of a program, unless they were built to be called in another way."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from aotc.ir.specs.kernels import StoredKernel
from aotc.layers.kernels import Launch, LayerKernel

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank


class ProgramKernels:
    """The `BundleKernels` of one of a rank's programs."""

    def __init__(self, stored: Mapping[str, StoredKernel], rank: "Rank") -> None:
        self._stored = stored
        self._rank = rank

    def has(self, kernels: Sequence[LayerKernel]) -> bool:
        """Whether `kernels` can all run. It warns if they are there and one is out of date."""
        if not kernels or any(kernel.name not in self._stored for kernel in kernels):
            return False
        outdated = next((each for each in kernels if not each.can_call(self._stored[each.name])), None)
        if outdated:
            self._rank.stats.fell_back(
                f"the bundle's {outdated.label} was built for another version of aotc, so torch's operators "
                "take its place; build the model again"
            )
        return outdated is None

    def launch(self, name: str) -> Launch:
        """The Triton kernel of this name."""
        return self._rank.artifact(self._stored[name].file)

    def library(self, name: str) -> ctypes.CDLL:
        """The C++ kernel of this name."""
        return self._rank.library(self._stored[name].file)
