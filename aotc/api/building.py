"""`build`: look in the cache, then call the compiler."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from aotc.api.subjects import Live, Model, is_live, live_model, name_model
from aotc.cache.location import open_store
from aotc.cache.lookup import build_query, look_up
from aotc.cache.query import list_builds, store_errors
from aotc.errors import BuildError, UsageError
from aotc.events import SILENT, BuildSettings, Outcome, Progress
from aotc.platform import host
from aotc.platform.collector import seldom_collecting
from aotc.platform.paths import PathLike
from aotc.platform.target import Target
from aotc.recipes.options import ATTENTION_BACKENDS, Options, take_shard, whole_number
from aotc.recipes.recipe import Recipe
from cache_store import Store

# Each worker holds a torch and a C++ compiler, and takes seconds to start.
_DEFAULT_JOBS_LIMIT = 16
_BYTES_PER_JOB = 1 << 30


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


@seldom_collecting()
def build(
    model: PathLike | Sequence[PathLike] | Callable[..., object] | Live | None = None,
    example_inputs: object = None,
    *,
    dynamic: Mapping[str, int | Sequence[int]] | None = None,
    recipe: PathLike | None = None,
    cache_dir: PathLike | None = None,
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
    dump: PathLike | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    progress: Progress = SILENT,
    **options: object,
) -> BuildResult:
    """Compiles a model into the cache, unless its bundle is already there and whole.

    `model` is a name, a list of names, or a module or marked function. The last two take `example_inputs`: a
    tuple, a dict, or a list of such calls. `dynamic` lists the dimensions of an argument that may vary.

    `options` are the flags of `aotc build`: `target`, `dtype`, `tp`, `pp`, `batch_sizes`, `level`, `task`,
    `attention`, `quantize` and `lora_rank`. They override the recipe's. Several models, targets, dtypes or
    rank counts give a bundle each. `trust_remote_code` lets a Hugging Face model's remote code run.
    """
    if not isinstance(trust_remote_code, bool | None):
        raise UsageError(f"trust_remote_code cannot be {trust_remote_code!r:.80}", "give True or False")
    started = time.monotonic()
    store = open_store(cache_dir)
    jobs = default_jobs() if jobs is None else whole_number("jobs", jobs, 1, 1024)
    given: dict[str, Model] = {}
    if isinstance(model, Live) or is_live(model):
        if example_inputs is None and not isinstance(model, Live):
            raise UsageError(
                "a module is built from example calls", "pass example_inputs=(x,), or use aotc.record"
            )
        if trust_remote_code:
            raise UsageError("trust_remote_code is for a model given by name", "leave it out")
        live = model if isinstance(model, Live) else live_model(model, example_inputs, dynamic)
        model, given = live.name, {live.name: live}
    elif example_inputs is not None or dynamic is not None:
        raise UsageError("example_inputs and dynamic are for a module, not a name", "leave them out")
    listed = list_builds({"model": model, **options}, recipe)
    if shard is not None and not (listed := take_shard(listed, shard)):
        progress.warn(f"shard {shard} has nothing to build, as there are fewer builds than shards")
    planned = _resolve(listed, given, bool(trust_remote_code))
    for name in sorted({each["attention"] for each in listed if "attention" in each} - {*ATTENTION_BACKENDS}):
        progress.warn(
            f"attention {name} is not {' or '.join(ATTENTION_BACKENDS)}, so register it before loading"
        )
    builds = []
    for number, (each, resolved, target) in enumerate(planned, 1):
        settings = BuildSettings(jobs, Path(os.path.expanduser(dump)) if dump else None, dry_run, progress)
        if len(planned) > 1:
            progress.stage(f"build {number} of {len(planned)}: {each.name} for {target}")
            settings = replace(settings, dump=settings.dump and settings.dump / f"{number}-{target}")
        with store_errors(BuildError):
            builds.append(_build_one(each, resolved, target, store, settings))
    manifests = [each.outcome.manifest for each in builds if each.outcome.manifest]
    return BuildResult(
        keys=[manifest.key for manifest in manifests],
        digests=[manifest.digest for manifest in manifests],
        compiled=sum(each.outcome.compiled for each in builds),
        reused=sum(each.outcome.reused for each in builds),
        seconds=time.monotonic() - started,
        builds=builds,
    )


def default_jobs() -> int:
    """How many workers the cores and the memory allow. The process that traces takes one worker's memory."""
    return max(min(host.cores(), host.memory() // _BYTES_PER_JOB - 1, _DEFAULT_JOBS_LIMIT), 1)


def _resolve(
    listed: list[Options], given: dict[str, Model], trusted: bool
) -> list[tuple[Model, Recipe, Target]]:
    """Every build's model, recipe and target, so that a mistake in the last shows before the first runs."""
    names = dict.fromkeys(options["model"] for options in listed)
    models = {name: given.get(name) or name_model(name, trusted=trusted) for name in names}
    planned = [(models[each["model"]], *models[each["model"]].resolve(each)) for each in listed]
    return list(dict.fromkeys(planned))


def _build_one(model: Model, recipe: Recipe, target: Target, store: Store, settings: BuildSettings) -> Build:
    with model.pristine():
        # A dump is written while tracing, so asking for one is asking to trace again.
        query = model.refine(build_query(model.identity(), recipe, target))
        for manifest in [] if settings.dump else look_up(store, query).matches:
            if not (damage := store.verify(manifest.key)):
                outcome = Outcome(manifest, 0, 0, 0, len(manifest.artifacts), manifest.notes)
                return Build(model.name, recipe, target, outcome, present=True)
            settings.progress.stage(f"bundle {manifest.key[:12]} needs repair: {damage[0].message}")
        return Build(model.name, recipe, target, model.build(recipe, target, store, settings), present=False)
