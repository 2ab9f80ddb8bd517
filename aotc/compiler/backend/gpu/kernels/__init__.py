"""aotc's Triton kernels, which a GPU build compiles ahead of time."""

from dataclasses import dataclass

from torch import nn

from aotc.ir.plan import TensorType


@dataclass(frozen=True)
class GluonLauncher:
    """A module that launches the stand-in of `kernel`, the `module:name` of Gluon for one architecture."""

    module: nn.Module
    kernel: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Launcher:
    """A module that launches a layer's kernel, and its inputs in order. Each symbol is dynamic, from 1 up.

    The module may write to its inputs, and returns a tuple of tensors. A build takes `faster` in its place
    where that serves the target, compiles, and passes its check.
    """

    module: nn.Module
    inputs: dict[str, TensorType]
    faster: GluonLauncher | None = None
