"""Takes a job from its description to C++, inside a worker."""

import contextlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from aotc.compat.patches import install, patched
from aotc.compiler.backend import widened
from aotc.compiler.backend.compat import codegen, gluon, graph, numerics, overlap, settings
from aotc.compiler.backend.cpu import weights
from aotc.compiler.backend.cxx import Sources, has_custom_kernels
from aotc.compiler.backend.gpu.fusion import fuse, overlaps
from aotc.compiler.backend.gpu.kernels import Launcher
from aotc.compiler.backend.gpu.row_fusion import ROW_LINEAR
from aotc.compiler.backend.jobs import Launches, kernel_spec, read_piece
from aotc.compiler.backend.linears import cpu_lowerings, gpu_lowerings
from aotc.compiler.check.sizes import example_sizes, free_symbols, piece_examples
from aotc.platform.target import Target


@dataclass(frozen=True)
class Generated:
    """The code for a job, and what timing chose for its kernels.

    `graph` is what Inductor made the code from, and `shapes` has those of its tensors that are fixed.
    `has_safer` says whether a second attempt would give other code.
    """

    sources: Sources
    launches: Launches
    graph: torch.fx.GraphModule
    shapes: dict[str, tuple[int, ...]]
    has_safer: bool


class Generator:
    """Generates code for one target. It changes torch's settings, so a process can have only one.

    Only with a `timing_lock` does it use the GPU.
    """

    def __init__(self, target: Target, timing_lock: Path | None) -> None:
        self._target, self._timing_lock = target, timing_lock
        self._device = torch.device("cuda", 0) if target.device == "cuda" else torch.device("cpu")
        settings.configure(target)
        if overlap.is_possible(target):
            install([overlap.HARMLESS_ASSEMBLY])
        if has_custom_kernels(target):
            weights.install()
        if target.device == "cuda":
            from aotc.compiler.backend.gpu.kernels.variance import merge_moments

            install([numerics.MERGE_MOMENTS], merge_moments)
        if target.device == "cuda" and timing_lock is None:
            from aotc.compiler.backend.compat import offline

            offline.pretend(target)

    def generate(self, job: dict[str, Any], known: Launches | None, safer: bool) -> Generated:
        """The code for a job as `jobs.describe` gives it. `safer` code fuses nothing and has no Gluon.

        `known` is given if the build is tuned, and holds the launches that earlier builds timed.
        """
        # A layer's kernels are never timed: Inductor would run them on made-up page tables.
        with contextlib.ExitStack() as stack:
            chosen = stack.enter_context(self._choosing_launches(known if "piece" in job else None))
            if has_safer := "piece" in job:
                traced = self._trace_piece(job, known is not None, safer)
            else:
                launcher = pkgutil.resolve_name(job["kernel"])(kernel_spec(job))
                faster = None if safer else launcher.faster
                if faster and faster.capability == self._target.capability:
                    has_safer = True
                    stack.enter_context(gluon.substituted(faster.kernel))
                    launcher = replace(launcher, module=faster.module)
                traced = self._trace_kernel(launcher)
            all_wait = traced.overlaps and overlap.is_possible(self._target)
            with patched([overlap.WAITS] if all_wait else []):
                sources, rewritten = codegen.generate(traced, safer)
        if overlap.is_possible(self._target) and not safer:
            code = overlap.launch_early(sources.code, all_wait and "settled" in job, all_wait)
            sources = replace(sources, code=code)
        shapes = {name: tuple(tensor.shape) for name, tensor in traced.tensors.items()}
        fixed = {name: shape for name, shape in shapes.items() if all(type(size) is int for size in shape)}
        return Generated(sources, chosen, rewritten, fixed, has_safer)

    def _choosing_launches(self, known: Launches | None) -> contextlib.AbstractContextManager[Launches]:
        if self._target.device == "cpu":
            return contextlib.nullcontext({})
        from aotc.compiler.backend.compat import launches

        return (
            launches.by_rule()
            if known is None
            else launches.by_timing(self._target, known, self._timing_lock)
        )

    def _trace_piece(self, job: dict[str, Any], tuned: bool, safer: bool) -> graph.Traced:
        piece, sizes, tokens = read_piece(job), job["sizes"], job.get("tokens")
        lowered = widened.lowerings(self._target.device) | self._lowerings(tuned)
        fuses = ROW_LINEAR in lowered and not safer

        def trace(examples: dict[str, int]) -> graph.Traced:
            traced = graph.trace_piece(piece, sizes, examples, self._device, lowered)
            facts = bool(tokens) or not examples, "settled" in job
            fused = fuse(piece, traced.tensors, self._target, self._device, *facts) if fuses else piece
            if fused == piece:
                return traced
            traced = graph.trace_piece(fused, sizes, examples, self._device, lowered)
            has_one_row = any(step.op == ROW_LINEAR for step in fused.steps)
            return replace(traced, is_one_row=has_one_row and not examples, overlaps=overlaps(fused))

        names = free_symbols(piece.inputs, sizes)
        if tokens:
            return trace({name: tokens - number for number, name in enumerate(names)})
        *usual, smallest = piece_examples(piece, names)
        for examples in usual:
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
                return trace(examples)
        return trace(smallest)

    def _lowerings(self, tuned: bool) -> dict[str, Callable[..., Any]]:
        if self._target.device == "cuda":
            return gpu_lowerings(overlap.is_possible(self._target), tuned)
        if not has_custom_kernels(self._target):
            return cpu_lowerings(has_kernels=False)
        return {
            **cpu_lowerings(has_kernels=True),
            "aten.linear.default": weights.linear,
            "aten.embedding.default": weights.embedding,
        }

    def _trace_kernel(self, launcher: Launcher) -> graph.Traced:
        examples = next(example_sizes(free_symbols(launcher.inputs, {}), {}))
        return graph.trace_launcher(launcher.module, launcher.inputs, examples, self._device)
