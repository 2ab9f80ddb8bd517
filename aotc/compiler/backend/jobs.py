"""What the pool is asked to compile, what it gives back, and the key under which the store remembers it."""

import hashlib
import json
import pkgutil
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypeAlias, TypedDict

from aotc.cache.checks import Check
from aotc.cache.compiler_digest import compiler_digest
from aotc.cache.source_digests import digest_sources
from aotc.compiler.backend import toolchain
from aotc.ir import codec
from aotc.ir.expr import Expr, symbols
from aotc.ir.plan import Piece
from aotc.layers.kernels import CppKernel, TritonKernel
from aotc.platform.target import Target
from aotc.recipes.weight_formats import FORMATS
from cache_store import Store

# No worker or checker imports these folders. Any other file may decide what an artifact holds, or whether it
# passes its check.
NOT_IN_WORKERS = ("api", "bench", "cli", "frontend")


@dataclass(frozen=True)
class PieceJob:
    """A piece, with some or all of its symbols fixed by `sizes`. `label` names it to the user.

    Its code is right for any value of the others. It is fastest for so many `tokens`, if that is given.
    If it `is_settled`, the weights of its linear layers are never being written when it is called.
    """

    piece: Piece
    sizes: dict[str, int]
    label: str
    tokens: int | None = None
    is_settled: bool = False


Job: TypeAlias = PieceJob | TritonKernel | CppKernel
# What timing chose for each GPU kernel, by its hash: block sizes, `num_warps` and `num_stages`.
Launches: TypeAlias = dict[str, dict[str, int]]
LAUNCHES = "launches"  # where an action's record keeps them


class WorkerSettings(TypedDict):
    """What the compile workers are started with. They use the GPU only if kernels are `timed`."""

    target: str
    timed: bool
    cuda_includes: list[str]
    temp: str
    jobs: int


class CompileRequest(TypedDict):
    """One job for a worker, as `describe` gives it. Without `link`, only its code is wanted, for `dump`.

    `launches` are given if the build is tuned. Code that is not `runnable` here has its graph checked.
    """

    job: dict[str, Any]
    dump: str | None
    link: bool
    launches: Launches | None
    safer: bool
    runnable: bool


class CheckRequest(TypedDict):
    """One artifact for the checker: its job, as `describe` gives it, and the file that holds its code.

    `fence` is the allocator to run it under. Only a piece needs `guards` and `widens`, as in `Built`.
    """

    job: dict[str, Any]
    file: str
    fence: NotRequired[str | None]
    guards: NotRequired[list[object]]
    widens: NotRequired[list[int]]


@dataclass(frozen=True)
class Built:
    """An object in the store, which is right for every call that meets `guards`.

    `requires` holds the oldest `glibc` and `libstdc++` that can load it. `widens` is as in `Artifact`.
    """

    file: str
    guards: tuple[Expr, ...]
    requires: dict[str, str]
    reused: bool
    widens: tuple[int, ...]
    check: Check


@dataclass(frozen=True)
class Rejected:
    """A job whose code failed its check however it was compiled."""

    reason: str


def is_spare(job: Job) -> bool:
    """Whether `job` leaves sizes dynamic that may never vary. A build does not fail for want of its code."""
    if not isinstance(job, PieceJob) or not job.piece.samples:
        return False
    shapes = [size for tensor in job.piece.inputs.values() for size in tensor.shape]
    return not job.sizes.keys() >= set(symbols(*shapes))


def is_tuned(target: Target, level: int) -> bool:
    """Whether kernels are launched as timing chose. It is all that a level changes in an artifact."""
    return level >= 3 and target.device == "cuda"


def known_launches(store: Store) -> Launches:
    """What the bundles in `store` were built with. A manifest holds that, so it ships with its bundle."""
    records = [info.get(LAUNCHES) for bundle in store.scan()[0] for _, info in bundle.actions.values()]
    return {name: choice for record in records if isinstance(record, dict) for name, choice in record.items()}


def describe(job: Job) -> dict[str, Any]:
    """`job` as JSON data, less everything that cannot change its artifact."""
    if isinstance(job, CppKernel):
        return {"library": job.source, "check": job.check}
    if isinstance(job, TritonKernel):
        cls = type(job.spec)
        spec = {"spec_type": f"{cls.__module__}:{cls.__qualname__}", "settings": codec.set_fields(job.spec)}
        return {"kernel": job.launcher, "check": job.check, **spec}
    steps = tuple(replace(step, module="", cut=None) for step in job.piece.steps)
    piece = replace(job.piece, steps=steps, batch=(), artifacts=(), fixed=())
    used = symbols(*[size for tensor in piece.inputs.values() for size in tensor.shape])
    sizes = {name: size for name, size in job.sizes.items() if name in used}
    if len(sizes) == len(used):
        piece = replace(piece, samples=())
    described = {"piece": codec.dumps(piece).decode(), "sizes": sizes, "formats": _formats(job)}
    return described | {name: n for name, n in (("tokens", job.tokens), ("settled", job.is_settled)) if n}


def read_piece(job: dict[str, Any]) -> Piece:
    """The piece that `describe` wrote. This process then finds its weight formats where that one did."""
    FORMATS.update(job["formats"])
    return codec.loads(job["piece"], Piece)


def _formats(job: Job) -> dict[str, str]:
    """The entries of the table of weight formats that the steps of a piece name."""
    steps = job.piece.steps if isinstance(job, PieceJob) else ()
    return {name: place for name, place in FORMATS.items() if any(name in step.args for step in steps)}


def kernel_spec(described: dict[str, Any]) -> object:
    """The spec of the Triton kernel of which `describe` gave this."""
    return codec.from_fields(pkgutil.resolve_name(described["spec_type"]), described["settings"])


def as_expr(data: Any) -> Expr:
    """An expression that has been through JSON."""
    return tuple(as_expr(part) for part in data) if isinstance(data, list) else data


def action_key(job: Job, target: Target, level: int) -> str:
    """The hash of everything that decides the artifact of `job`."""
    inputs = {
        "job": describe(job),
        "target": target.name,
        "tuned": is_tuned(target, level),
        "toolchain": toolchain.versions(target),
        "sources": compiler_digest(left_out=NOT_IN_WORKERS),
        "formats": digest_sources(place.partition(":")[0] for place in _formats(job).values()),
    }
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
