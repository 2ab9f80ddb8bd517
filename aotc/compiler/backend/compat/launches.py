"""Gives each GPU kernel one launch configuration: by rule, by timing, or as an earlier build timed it."""

import contextlib
import copy
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch
import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from aotc.compat.patches import Patch, around, patched, value
from aotc.compiler.backend.jobs import Launches
from aotc.errors import BuildError
from aotc.platform.file_lock import locked
from aotc.platform.target import Target

_Candidates: TypeAlias = Callable[[CachingAutotuner], list[triton.Config]]
_LEAST_TILE = 512
_WIDEST_ROW = 4096
_LEAST_STREAMED, _MOSTLY = 1 << 22, 16
# A kernel is timed alone and at one size, so a smaller gain over the rule may not last in a model.
_LEAST_GAIN = 1.05


@contextlib.contextmanager
def by_rule() -> Iterator[Launches]:
    """Inductor runs nothing, so there is no choice to keep."""
    with _compiling(lambda kernel: [_by_rule(kernel)], calls=False):
        yield {}


@contextlib.contextmanager
def by_timing(target: Target, known: Launches, lock: Path | None) -> Iterator[Launches]:
    """Kernels take what is `known` of them. The rest are timed, holding `lock`, or refused if there is none.

    Yields each kernel's choice, by a hash of its code, its sizes and the target.
    """
    timer = _Timer(target, known, lock)
    with _compiling(timer.candidates, calls=lock is not None), patched(_TIMING, timer):
        yield timer.chosen
    torch.cuda.empty_cache()


class _Timer:
    """Chooses the launches of one job's kernels."""

    def __init__(self, target: Target, known: Launches, lock: Path | None) -> None:
        self.chosen: Launches = {}
        self._target, self._known, self._lock = target, known, lock
        self._untimed: dict[CachingAutotuner, str] = {}

    def candidates(self, kernel: CachingAutotuner) -> list[triton.Config]:
        usual, name = _by_rule(kernel), _name(kernel, self._target)
        if not kernel.size_hints and len(kernel.configs) == 1:
            return [usual]
        if name in self._known:
            self.chosen[name] = self._known[name]
            return [_from_data(self._known[name])]
        if self._lock is None:
            raise BuildError(
                f"-O3 times kernels on the GPU, but this machine has no {self._target.name} "
                "and no bundle in the cache has timed these kernels",
                "import a bundle that was built with -O3 on such a GPU, or build with -O2, which needs none",
            )
        self._untimed[kernel], self.chosen[name] = name, _as_data(usual)
        return [usual, *[other for other in kernel.configs if _as_data(other) != _as_data(usual)]]

    def time_once(
        self, run: object, kernel: CachingAutotuner, /, *arguments: object, stream: object, **named: object
    ) -> None:
        if kernel in self._untimed:
            fastest = _fastest(kernel, arguments, named)
            kernel.save_gpu_kernel(0, fastest)
            self.chosen[self._untimed.pop(kernel)] = _as_data(fastest.config)

    def bench_alone(self, bench: Callable[..., float], /, *arguments: object, **named: object) -> float:
        assert self._lock is not None
        with locked(self._lock):
            return bench(*arguments, **named)


@contextlib.contextmanager
def _compiling(candidates: _Candidates, calls: bool) -> Iterator[None]:
    """Compiles a kernel's `candidates` and keeps the first. With `calls`, Inductor then calls each kernel."""
    # Each job chooses its launches afresh, so it takes no kernel from the one before.
    PyCodeCache.cache_clear()
    with patched(_COMPILING, candidates), patched([] if calls else [_NO_CALLS]):
        yield


def _compile_candidates(
    candidates: _Candidates,
    precompile: Callable[..., None],
    kernel: CachingAutotuner,
    *args: object,
    **kwargs: object,
) -> None:
    if kernel.configs:
        kernel.configs = candidates(kernel)
    precompile(kernel, *args, **kwargs)
    kernel.save_gpu_kernel(0, kernel.launchers[0])


def _only_define_kernels(tune: Callable[..., None], wrapper: PythonWrapperCodegen) -> None:
    wrapper.kernel_autotune_calls.clear()
    tune(wrapper)


_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner"
_COMPILING = (
    Patch(
        "torch._inductor.config:dynamic_scale_rblock",
        "it adds a candidate by the registers that a loaded kernel uses",
        value(False),
    ),
    Patch("torch._inductor.config:use_static_cuda_launcher", "it loads each kernel onto a GPU", value(False)),
    Patch(
        "torch._inductor.config:autotune_local_cache",
        "it would take the choice of an earlier job",
        value(False),
    ),
    Patch(
        f"{_AUTOTUNER}.precompile",
        "aotc picks the candidates, and a kernel's binary must be saved even if it is never run",
        around(_compile_candidates),
    ),
)
_NO_CALLS = Patch(
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.generate_and_run_autotune_block",
    "it would run each kernel on a GPU",
    around(_only_define_kernels),
)
_TIMING = (
    Patch(
        f"{_AUTOTUNER}.run",
        "only a kernel that no earlier build has timed is run, and it must beat the rule clearly",
        around(_Timer.time_once),
    ),
    Patch(f"{_AUTOTUNER}.bench", "workers share one GPU, so they take turns", around(_Timer.bench_alone)),
)


def _fastest(kernel: CachingAutotuner, arguments: tuple[object, ...], named: dict[str, object]) -> Any:
    """The best that coordinate descent finds, or the rule's, which is first, if that is nearly as good."""

    def seconds(launcher: object) -> float:
        return kernel.bench(launcher, *arguments, **named)

    usual = kernel.launchers[0]
    best = kernel.coordinate_descent_tuning(min(kernel.launchers, key=seconds), *arguments, **named)
    return best if best is not usual and seconds(best) * _LEAST_GAIN < seconds(usual) else usual


def _name(kernel: CachingAutotuner, target: Target) -> str:
    """Leaves out the kernel's own name, which holds its number within a piece."""
    code = kernel.fn.src.replace(kernel.fn.__name__, "")
    facts = [kernel.triton_meta["signature"], kernel.triton_meta["constants"], kernel.size_hints]
    # One of aotc's kernels has a grid for each block size that it offers, and for no other.
    facts += [] if kernel.size_hints else map(_as_data, kernel.configs)
    return hashlib.sha256(repr([target.name, code, *facts]).encode()).hexdigest()[:32]


def _as_data(launch: triton.Config) -> dict[str, int]:
    return {**launch.kwargs, "num_warps": launch.num_warps, "num_stages": launch.num_stages}


def _from_data(choice: dict[str, int]) -> triton.Config:
    blocks = dict(choice)
    return triton.Config(blocks, num_warps=blocks.pop("num_warps"), num_stages=blocks.pop("num_stages"))


def _by_rule(kernel: CachingAutotuner) -> triton.Config:
    """The candidate that timing would most likely pick.

    Work that can fill the card wants tiles large enough for wide loads. Smaller work, such as a decode
    step's, is bound by latency: it wants many blocks, and rows that are reduced in one pass.
    """
    sizes, processors = kernel.size_hints, kernel.device_props.multi_processor_count
    if not sizes:  # one of aotc's kernels, which names its configuration
        return kernel.configs[0]

    def tile(candidate: triton.Config, axis: str) -> int:
        return min(candidate.kwargs.get(f"{axis.upper()}BLOCK", sizes[axis]), sizes[axis])

    def blocks(candidate: triton.Config) -> int:
        return math.prod(sizes[axis] // tile(candidate, axis) for axis in sizes if not axis.startswith("r"))

    # A square tile is for a transpose. A large loop that is all contiguous along x wants whole rows.
    scores, candidates = kernel.inductor_meta.get("tiling_scores") or {}, kernel.configs
    is_large = sizes.keys() == {"x", "y"} and math.prod(sizes.values()) >= _LEAST_STREAMED
    if is_large and scores.get("x", 0) > _MOSTLY * scores.get("y", 0):
        candidates = sorted(candidates, key=lambda each: -min(tile(each, "x"), _LEAST_TILE // 2))
    for candidate in candidates:
        if blocks(candidate) >= processors and math.prod(tile(candidate, a) for a in sizes) >= _LEAST_TILE:
            return candidate
    chosen = copy.deepcopy(max(kernel.configs, key=blocks))
    if kernel.heuristic_type == HeuristicType.REDUCTION and chosen.kwargs.get("XBLOCK") == 1:
        chosen.kwargs["R0_BLOCK"] = max(chosen.kwargs["R0_BLOCK"], min(sizes["r0_"], _WIDEST_ROW))
    return chosen
