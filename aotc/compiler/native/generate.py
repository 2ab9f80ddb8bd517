"""Takes a job from its description to C++, inside a worker."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from aotc.bundle import codec
from aotc.bundle.plan import Piece
from aotc.bundle.site import Site
from aotc.bundle.target import Target
from aotc.compiler.native import graph, inductor
from aotc.compiler.native.cxx import Sources

# Inductor plans for the example sizes, so they are those of a usual prompt. They are smaller where many
# sizes multiply, or where the piece cannot take large ones.
_EXAMPLE_UNITS = (96, 12, 2)


class Generator:
    """Generates code for one target. It changes torch's settings, so a process can have only one."""

    def __init__(self, target: Target, tuned: bool, tuning_lock: Path) -> None:
        self._target, self._tuned, self._tuning_lock = target, tuned, tuning_lock
        self._device = torch.device("cuda", 0) if target.device == "cuda" else torch.device("cpu")
        inductor.configure(target, tuned)

    def generate(self, job: dict[str, Any]) -> Sources:
        """The code for a job in the form that `jobs.describe` gives."""
        if "kernel" in job:
            return self._kernel(job["kernel"], codec.loads(job["site"], Site))
        return self._piece(codec.loads(job["piece"], Piece), job["sizes"])

    def _piece(self, piece: Piece, sizes: dict[str, int]) -> Sources:
        lowered = (
            {"aten.linear.default": inductor.one_row_linear} if inductor.is_vectorised(self._target) else {}
        )
        *usual, smallest = _examples(graph.free_symbols(piece.inputs, sizes))
        for examples in usual:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
                traced = graph.trace_piece(piece, sizes, examples, self._device, lowered)
                break
        else:
            traced = graph.trace_piece(piece, sizes, smallest, self._device, lowered)
        return inductor.generate(traced)

    def _kernel(self, name: str, site: Site) -> Sources:
        spec = importlib.import_module("aotc.compiler.kernels").KERNELS[name](site)
        examples = next(_examples(graph.free_symbols(spec.inputs, {})))
        return inductor.generate(graph.trace_launcher(spec.module, spec.inputs, examples, self._device))


def _examples(names: list[str]) -> Iterator[dict[str, int]]:
    """Sizes to trace with, best first. They differ, so that no two symbols are taken to be equal."""
    for unit in _EXAMPLE_UNITS[len(names) > 2 :]:
        yield {name: unit * (number + 2) for number, name in enumerate(names)}
