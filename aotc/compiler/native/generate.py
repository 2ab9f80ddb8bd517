"""Takes a job from its description to C++, inside a worker."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from aotc.bundle import codec
from aotc.bundle.plan import Piece
from aotc.bundle.site import Site
from aotc.bundle.target import Target
from aotc.compiler.native import cpu_weights, graph, inductor
from aotc.compiler.native.cxx import Sources, has_own_kernels
from aotc.ops.library import EXPERT_LINEAR, QUANTIZED_LINEAR

# Inductor plans for the example sizes, so they are those of a usual prompt. They are smaller where many
# sizes multiply, or where the piece cannot take large ones.
_EXAMPLE_UNITS = (96, 12, 2)


class Generator:
    """Generates code for one target. It changes torch's settings, so a process can have only one."""

    def __init__(self, target: Target, tuned: bool, tuning_lock: Path) -> None:
        self._target, self._tuned, self._tuning_lock = target, tuned, tuning_lock
        self._device = torch.device("cuda", 0) if target.device == "cuda" else torch.device("cpu")
        inductor.configure(target)
        if target.device == "cuda" and not tuned:
            from aotc.compiler.native import gpu

            gpu.pretend(target)

    def generate(self, job: dict[str, Any]) -> Sources:
        """The code for a job in the form that `jobs.describe` gives."""
        with self._choosing_launches(is_piece="piece" in job):
            if "piece" in job:
                return inductor.generate(self._trace_piece(codec.loads(job["piece"], Piece), job["sizes"]))
            return inductor.generate(self._trace_kernel(job["kernel"], codec.loads(job["site"], Site)))

    def _choosing_launches(self, is_piece: bool) -> contextlib.AbstractContextManager[None]:
        if self._target.device == "cpu":
            return contextlib.nullcontext()
        from aotc.compiler.native import gpu

        if self._tuned:
            gpu.require(self._target)
        # Our own kernels are never timed: Inductor would run them on made-up block tables.
        return gpu.timed(self._tuning_lock) if self._tuned and is_piece else gpu.untimed()

    def _trace_piece(self, piece: Piece, sizes: dict[str, int]) -> graph.Traced:
        lowered = self._lowerings()
        *usual, smallest = _examples(graph.free_symbols(piece.inputs, sizes))
        for examples in usual:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
                return graph.trace_piece(piece, sizes, examples, self._device, lowered)
        return graph.trace_piece(piece, sizes, smallest, self._device, lowered)

    def _lowerings(self) -> dict[str, Callable[..., Any]]:
        if self._target.device == "cuda":
            from aotc.compiler.native import gpu_linears

            ours: dict[str, Any] = {
                QUANTIZED_LINEAR: gpu_linears.quantized_linear,
                EXPERT_LINEAR: gpu_linears.expert_linear,
            }
            # With tuning, Inductor makes its own one-row kernels, and fuses their neighbours into them.
            return ours if self._tuned else {**ours, "aten.linear.default": gpu_linears.linear}
        if not has_own_kernels(self._target):
            return {QUANTIZED_LINEAR: _dequantized_linear}
        return {
            QUANTIZED_LINEAR: cpu_weights.quantized_linear,
            "aten.linear.default": cpu_weights.linear,
            "aten.embedding.default": cpu_weights.embedding,
        }

    def _trace_kernel(self, name: str, site: Site) -> graph.Traced:
        from aotc.compiler.kernels import KERNELS

        spec = KERNELS[name](site)
        examples = next(_examples(graph.free_symbols(spec.inputs, {})))
        return graph.trace_launcher(spec.module, spec.inputs, examples, self._device)


def _dequantized_linear(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: Any
) -> torch.Tensor:
    return torch.ops.aten.linear.default(x, (weight * scale.unsqueeze(1)).to(x.dtype), bias)


def _examples(names: list[str]) -> Iterator[dict[str, int]]:
    """Sizes to trace with, best first. They differ, so that no two symbols are taken to be equal."""
    for unit in _EXAMPLE_UNITS[len(names) > 2 :]:
        yield {name: unit * (number + 2) for number, name in enumerate(names)}
