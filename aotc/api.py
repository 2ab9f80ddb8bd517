"""`build` and `load`: look in the cache, then call the compiler or the runtime."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aotc.bundle import host
from aotc.bundle.choices import ATTENTION_BACKENDS, Choices, resolve_recipe, take_shard, whole_number
from aotc.bundle.errors import BuildError, CacheMiss, CorruptArtifact
from aotc.bundle.events import SILENT, BuildOptions, Outcome, Progress
from aotc.bundle.location import PathLike, open_store
from aotc.bundle.lookup import build_request, look_up, pretrained_identity
from aotc.bundle.manifest import Manifest
from aotc.bundle.recipe import Recipe
from aotc.bundle.source import ModelFiles, open_model
from aotc.bundle.target import Target
from aotc.bundle.wanted import find_bundle, list_builds, one_build, pretrained_request, store_errors
from aotc.bundle.world import world_size
from cache_store import Store

# Each worker holds a torch and a C++ compiler, and a container often sees more cores than it may use.
_DEFAULT_JOBS_LIMIT = 8


@dataclass(frozen=True)
class Build:
    """One bundle of a call to `build`. One that was `present` was not traced, so has no count of pieces."""

    model: str
    recipe: Recipe
    target: Target
    outcome: Outcome
    present: bool


@dataclass(frozen=True)
class BuildResult:
    """What `build` did: a key and a manifest digest for each bundle, and counts of artifacts."""

    keys: list[str]
    digests: list[str]
    compiled: int
    reused: int
    seconds: float
    builds: list[Build]


def build(
    model: PathLike | Iterable[PathLike] | None = None,
    *,
    recipe: PathLike | None = None,
    cache_dir: PathLike | None = None,
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
    dump: PathLike | None = None,
    dry_run: bool = False,
    progress: Progress = SILENT,
    **choices: Any,
) -> BuildResult:
    """Compiles a model into the cache, unless its bundle is already there and whole.

    `choices` are the flags of `aotc build`: `target`, `dtype`, `tp`, `pp`, `batch_sizes`, `level`, `task`,
    `attention`, `quantize` and `lora_rank`. They override the recipe's. Several models, targets, dtypes or
    rank counts give a bundle each.
    """
    started = time.monotonic()
    store = open_store(cache_dir)
    jobs = min(host.cores(), _DEFAULT_JOBS_LIMIT) if jobs is None else whole_number("jobs", jobs, 1, 1024)
    listed = list_builds({"model": model, **choices}, recipe)
    if shard is not None and not (listed := take_shard(listed, shard)):
        progress.warn(f"shard {shard} has nothing to build, as there are fewer builds than shards")
    planned = _resolve(listed)
    for name in sorted({each["attention"] for each in listed if "attention" in each} - {*ATTENTION_BACKENDS}):
        progress.warn(
            f"attention {name} is not {' or '.join(ATTENTION_BACKENDS)}, so register it before loading"
        )
    builds = []
    for number, (files, resolved, target) in enumerate(planned, 1):
        options = BuildOptions(jobs, Path(os.path.expanduser(dump)) if dump else None, dry_run, progress)
        if len(planned) > 1:
            progress.stage(f"build {number} of {len(planned)}: {files.name} for {target}")
            options = replace(options, dump=options.dump and options.dump / f"{number}-{target}")
        with store_errors(BuildError):
            builds.append(_build_one(files, resolved, target, store, options))
    manifests = [each.outcome.manifest for each in builds if each.outcome.manifest]
    return BuildResult(
        keys=[manifest.key for manifest in manifests],
        digests=[manifest.digest for manifest in manifests],
        compiled=sum(each.outcome.compiled for each in builds),
        reused=sum(each.outcome.reused for each in builds),
        seconds=time.monotonic() - started,
        builds=builds,
    )


def load(
    model: PathLike,
    *,
    cache_dir: PathLike | None = None,
    device: Any = None,
    key: str | None = None,
    digest: str | None = None,
    weights: Any = None,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    attention: str | Callable[..., Any] | None = None,
    recipe: PathLike | None = None,
    **choices: Any,
) -> Any:
    """The model, running from the best bundle that this machine can take. Nothing is traced or compiled.

    `device`, `key` and any of `build`'s choices narrow the lookup, and `digest` pins a manifest. `weights` is
    a folder, a state dict or `"random"`, in place of the model's own. `attention` is a backend's name or a
    function, in place of the bundle's. Raises CacheMiss if no bundle serves.
    """
    store = open_store(cache_dir)
    backend = None if callable(attention) else attention
    wanted = one_build({"model": model, "attention": backend, **choices}, recipe)
    files = open_model(wanted["model"])

    def find() -> Manifest:
        request = pretrained_request(files, wanted, device, world_size(), key, digest)
        if request.ranks != world_size():
            raise CacheMiss(
                f"tp times pp is {request.ranks}, but the world size is {world_size()}",
                f"start the ranks with torchrun --nproc-per-node {request.ranks}",
            )
        return find_bundle(store, request, files.spec, recipe)

    from aotc.runtime.loader import load_bundle

    with store_errors(CorruptArtifact):
        return load_bundle(
            find,
            store,
            files,
            device=device,
            weights=weights,
            max_model_len=max_model_len,
            kv_cache_bytes=kv_cache_bytes,
            attention=attention if callable(attention) else wanted.get("attention"),
        )


def _resolve(listed: list[Choices]) -> list[tuple[ModelFiles, Recipe, Target]]:
    """Every build's model, recipe and target, so that a mistake in the last shows before the first runs."""
    models = {name: open_model(name) for name in dict.fromkeys(choices["model"] for choices in listed)}
    planned = []
    for choices in listed:
        files, target = models[choices["model"]], host.resolve_target(choices.get("target"))
        planned.append((files, resolve_recipe(choices, target, files.config), target))
    return list(dict.fromkeys(planned))


def _build_one(
    files: ModelFiles, recipe: Recipe, target: Target, store: Store, options: BuildOptions
) -> Build:
    # A dump is written while tracing, so asking for one is asking to trace again.
    request = build_request(pretrained_identity(files), recipe, target)
    for manifest in [] if options.dump else look_up(store, request).matches:
        if not (damage := store.verify(manifest.key)):
            outcome = Outcome(manifest, 0, 0, 0, len(manifest.artifacts), manifest.notes)
            return Build(files.name, recipe, target, outcome, present=True)
        options.progress.stage(f"bundle {manifest.key[:12]} needs repair: {damage[0].message}")

    from aotc.models.pretrained import build_pretrained

    return Build(files.name, recipe, target, build_pretrained(files, recipe, target, store, options), False)
