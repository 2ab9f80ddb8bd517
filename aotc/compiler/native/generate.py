"""Takes a job from its description to C++, inside a worker."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from aotc.bundle import codec
from aotc.bundle.plan import Piece
from aotc.bundle.site import Site
from aotc.bundle.target import Target
from aotc.compiler.native import cpu_weights, graph, inductor, overlap
from aotc.compiler.native.cxx import Sources, has_own_kernels
from aotc.compiler.native.jobs import Launches
from aotc.compiler.native.row_fusion import ROW_LINEAR, fuse_rows
from aotc.ops.library import QUANTIZED_LINEAR

# Inductor plans for the example sizes, so they are those of a usual prompt. They are smaller where many
# sizes multiply, or where the piece cannot take large ones.
_EXAMPLE_UNITS = (96, 12, 2)


class Generator:
    """Generates code for one target. It changes torch's settings, so a process can have only one.

    Only with a `timing_lock` does it use the GPU.
    """

    def __init__(self, target: Target, timing_lock: Path | None) -> None:
        self._target, self._timing_lock = target, timing_lock
        self._device = torch.device("cuda", 0) if target.device == "cuda" else torch.device("cpu")
        inductor.configure(target)
        if target.device == "cuda" and timing_lock is None:
            from aotc.compiler.native import gpu

            gpu.pretend(target)

    def generate(self, job: dict[str, Any], known: Launches | None) -> tuple[Sources, Launches]:
        """The code for a job in the form that `jobs.describe` gives, and what timing chose for its kernels.

        `known` is given if the build is tuned, and holds the choices of earlier builds.
        """
        # Attention kernels are never timed: Inductor would run them on made-up block tables.
        with self._choosing_launches(known if "piece" in job else None) as chosen:
            if "piece" in job:
                traced = self._trace_piece(codec.loads(job["piece"], Piece), job["sizes"], known is not None)
            else:
                traced = self._trace_kernel(job["kernel"], codec.loads(job["site"], Site))
            sources = inductor.generate(traced)
        if overlap.is_possible(self._target):
            sources = replace(sources, code=overlap.launch_early(sources.code))
        return sources, chosen

    def _choosing_launches(self, known: Launches | None) -> contextlib.AbstractContextManager[Launches]:
        if self._target.device == "cpu":
            return contextlib.nullcontext({})
        from aotc.compiler.native import launches

        return (
            launches.by_rule()
            if known is None
            else launches.by_timing(self._target, known, self._timing_lock)
        )

    def _trace_piece(self, piece: Piece, sizes: dict[str, int], tuned: bool) -> graph.Traced:
        lowered = self._lowerings(tuned)

        def trace(examples: dict[str, int]) -> graph.Traced:
            traced = graph.trace_piece(piece, sizes, examples, self._device, lowered)
            fused = fuse_rows(piece, traced.tensors, self._device) if ROW_LINEAR in lowered else piece
            if fused == piece:
                return traced
            traced = graph.trace_piece(fused, sizes, examples, self._device, lowered)
            return replace(traced, is_one_row=not examples)

        *usual, smallest = _examples(graph.free_symbols(piece.inputs, sizes))
        for examples in usual:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
                return trace(examples)
        return trace(smallest)

    def _lowerings(self, tuned: bool) -> dict[str, Callable[..., Any]]:
        if self._target.device == "cuda":
            from aotc.compiler.native.gpu_linears import GpuLinears

            return GpuLinears(overlap.is_possible(self._target), tuned).lowerings()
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
