"""Gives each GPU kernel one launch configuration: by rule, by timing, or as an earlier build timed it."""

import contextlib
import copy
import hashlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from aotc.compiler.backend.jobs import Launches
from aotc.compiler.backend.prebuilt import locked
from aotc.errors import BuildError
from aotc.platform.target import Target

_LEAST_TILE = 512
_WIDEST_ROW = 4096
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
    chosen: Launches = {}
    untimed: dict[Any, str] = {}
    bench = CachingAutotuner.bench

    def candidates(kernel: Any) -> list[Any]:
        usual, name = _by_rule(kernel), _name(kernel, target)
        if not kernel.size_hints and len(kernel.configs) == 1:
            return [usual]
        if name in known:
            chosen[name] = known[name]
            return [_from_data(known[name])]
        if lock is None:
            raise BuildError(
                f"-O3 times kernels on the GPU, but this machine has no {target.name} "
                "and no bundle in the cache has timed these kernels",
                "import a bundle that was built with -O3 on such a GPU, or build with -O2, which needs none",
            )
        untimed[kernel], chosen[name] = name, _as_data(usual)
        return [usual, *[other for other in kernel.configs if _as_data(other) != _as_data(usual)]]

    def time_once(kernel: Any, *arguments: Any, stream: Any, **named: Any) -> None:
        if kernel in untimed:
            fastest = _fastest(kernel, arguments, named)
            kernel.save_gpu_kernel(0, fastest)
            chosen[untimed.pop(kernel)] = _as_data(fastest.config)

    def bench_alone(*arguments: Any, **named: Any) -> float:
        assert lock is not None
        with locked(lock):
            return bench(*arguments, **named)

    timing = mock.patch.multiple(CachingAutotuner, run=time_once, bench=bench_alone)
    with _compiling(candidates, calls=lock is not None), timing:
        yield chosen
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _compiling(candidates: Callable[[Any], list[Any]], calls: bool) -> Iterator[None]:
    """Compiles a kernel's `candidates` and keeps the first. With `calls`, Inductor then calls each kernel."""
    tune, precompile = PythonWrapperCodegen.generate_and_run_autotune_block, CachingAutotuner.precompile

    def define_kernels(wrapper: Any) -> None:
        if not calls:
            wrapper.kernel_autotune_calls.clear()
        tune(wrapper)

    def compile_candidates(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if kernel.configs:
            kernel.configs = candidates(kernel)
        precompile(kernel, *args, **kwargs)
        kernel.save_gpu_kernel(0, kernel.launchers[0])

    # Each job makes its own choices, so it takes no kernel from the one before.
    PyCodeCache.cache_clear()
    with (
        config.patch(dynamic_scale_rblock=False, use_static_cuda_launcher=False, autotune_local_cache=False),
        mock.patch.object(PythonWrapperCodegen, "generate_and_run_autotune_block", define_kernels),
        mock.patch.object(CachingAutotuner, "precompile", compile_candidates),
    ):
        yield


def _fastest(kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The best that coordinate descent finds, or the rule's, which is first, if that is nearly as good."""

    def seconds(launcher: Any) -> float:
        return kernel.bench(launcher, *arguments, **named)

    usual = kernel.launchers[0]
    best = kernel.coordinate_descent_tuning(min(kernel.launchers, key=seconds), *arguments, **named)
    return best if best is not usual and seconds(best) * _LEAST_GAIN < seconds(usual) else usual


def _name(kernel: Any, target: Target) -> str:
    """Leaves out the kernel's own name, which holds its number within a piece."""
    code = kernel.fn.src.replace(kernel.fn.__name__, "")
    facts = [kernel.triton_meta["signature"], kernel.triton_meta["constants"], kernel.size_hints]
    # A kernel of our own has a grid for each block size that it offers, and for no other.
    facts += [] if kernel.size_hints else map(_as_data, kernel.configs)
    return hashlib.sha256(repr([target.name, code, *facts]).encode()).hexdigest()[:32]


def _as_data(launch: Any) -> dict[str, int]:
    return {**launch.kwargs, "num_warps": launch.num_warps, "num_stages": launch.num_stages}


def _from_data(choice: dict[str, int]) -> Any:
    blocks = dict(choice)
    return triton.Config(blocks, num_warps=blocks.pop("num_warps"), num_stages=blocks.pop("num_stages"))


def _by_rule(kernel: Any) -> Any:
    """The candidate that timing would most likely pick.

    Work that can fill the card wants tiles large enough for wide loads. Smaller work, such as a decode
    step's, is bound by latency: it wants many blocks, and rows that are reduced in one pass.
    """
    sizes, processors = kernel.size_hints, kernel.device_props.multi_processor_count
    if not sizes:  # a kernel of our own, which names its configuration
        return kernel.configs[0]

    def tile(candidate: Any, axis: str) -> int:
        return min(candidate.kwargs.get(f"{axis.upper()}BLOCK", sizes[axis]), sizes[axis])

    def blocks(candidate: Any) -> int:
        return math.prod(sizes[axis] // tile(candidate, axis) for axis in sizes if not axis.startswith("r"))

    for candidate in kernel.configs:
        if blocks(candidate) >= processors and math.prod(tile(candidate, a) for a in sizes) >= _LEAST_TILE:
            return candidate
    chosen = copy.deepcopy(max(kernel.configs, key=blocks))
    if kernel.heuristic_type == HeuristicType.REDUCTION and chosen.kwargs.get("XBLOCK") == 1:
        chosen.kwargs["R0_BLOCK"] = max(chosen.kwargs["R0_BLOCK"], min(sizes["r0_"], _WIDEST_ROW))
    return chosen
