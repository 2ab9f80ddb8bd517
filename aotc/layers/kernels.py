"""Describes the hand-written kernels of a layer. It names their code by string, and so imports none of it."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from aotc.ir.specs.kernels import StoredKernel

if TYPE_CHECKING:
    import torch

Launch: TypeAlias = Callable[[list["torch.Tensor"]], list["torch.Tensor"]]


@dataclass(frozen=True, kw_only=True)
class LayerKernel:
    """A kernel that a bundle holds under `name`, and that messages call `label`.

    `convention` is the version of what it and its caller agree on. Raise it whenever that changes: its
    arguments, or what they mean. `page_size` is the one that it is compiled for, or 0 if it serves any.
    `check` is the `module:function` that raises if the compiled code differs from torch's operators.
    """

    name: str
    label: str
    convention: int
    page_size: int = 0
    check: str

    def can_call(self, stored: StoredKernel) -> bool:
        """Whether a bundle's kernel of this name was built for the way that today's code calls it."""
        return (stored.convention, stored.page_size) == (self.convention, self.page_size)


@dataclass(frozen=True, kw_only=True)
class TritonKernel(LayerKernel):
    """A GPU kernel for one `spec`. `launcher` is the `module:function` that makes its `Launcher` from that.

    Its check is called as `check(spec, launch, device)`.
    """

    launcher: str
    spec: object


@dataclass(frozen=True, kw_only=True)
class CppKernel(LayerKernel):
    """The C functions of the file `source` in `compiler/backend/cpu`. Its check is given the library."""

    source: str


class BundleKernels(Protocol):
    """The compiled kernels of a loaded program."""

    def has(self, kernels: Sequence[LayerKernel]) -> bool:
        """Whether there are some, and the bundle holds every one in a form that today's code can call."""

    def launch(self, name: str) -> Launch:
        """The Triton kernel of this name."""

    def library(self, name: str) -> ctypes.CDLL:
        """The C++ kernel of this name."""
