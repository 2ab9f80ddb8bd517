"""`attach`, `detach` and `stats`."""

import itertools
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from aotc.api.subjects import Live, live_model, refuse_options_for_names
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest
from aotc.cache.query import find_bundle, one_build, store_errors
from aotc.errors import CacheMiss, CorruptArtifact, Error, FallbackWarning, UsageError
from aotc.platform.paths import PathLike
from aotc.recipes.options import nearest
from cache_store import Store

if TYPE_CHECKING:
    import torch

    from aotc.runtime.stats import Stats

T = TypeVar("T")
_POLICIES = ("error", "eager", "build")
_MOST_BUILDS = 8


def attach(
    module: T,
    *,
    cache_dir: PathLike | None = None,
    on_miss: str | None = None,
    device: "torch.device | str | int | None" = None,
    key: str | None = None,
    digest: str | None = None,
    recipe: PathLike | None = None,
    **options: object,
) -> T:
    """Makes `module` run the compiled pieces of its bundle, on its live weights, and returns it.

    It may be any object that holds modules, such as a pipeline, if that object was recorded.

    `on_miss`, else AOTC_ON_MISS, says what happens when no bundle serves the module or a call: `error`,
    `eager` (warn once and run Python) or `build` (also compile for that call). `key`, `digest` and `build`'s
    options narrow the lookup, and so does `device` for a module with no tensors.
    With AOTC_DISABLE=1 nothing is attached.
    """
    if os.environ.get("AOTC_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return module
    policy = str(on_miss or os.environ.get("AOTC_ON_MISS") or "error").strip().lower()
    if policy not in _POLICIES:
        raise UsageError(f"on_miss cannot be {policy!r}", nearest(policy, _POLICIES))
    if policy == "build" and (key or digest):
        raise UsageError("a pinned bundle cannot be built again", 'leave out on_miss="build", or the pin')
    from aotc.runtime.attach.attachment import Attachment
    from aotc.runtime.stats import Stats

    store, live = open_store(cache_dir), live_model(module)
    wanted = one_build({"model": live.name, **options}, recipe)
    refuse_options_for_names(wanted)
    _check_device(live, device)
    counters = Stats()
    rebuild = _builder(live, store, counters, {"recipe": recipe, **options}) if policy == "build" else None
    try:
        with live.pristine():
            query = live.query(wanted, live.subject.known_device or device, 1, key, digest)
            manifest = find_bundle(store, query, live.spec, recipe)
    except CacheMiss as miss:
        if policy == "error":
            raise
        detach(module)
        Attachment(module, None, counters, strict=False, miss=miss.message, rebuild=rebuild).install()
        counters.warn_once(miss.message)
        return module
    attach_bundle(live, store, manifest, device, counters, strict=policy == "error", rebuild=rebuild)
    return module


def attach_bundle(
    live: Live,
    store: Store,
    manifest: Manifest,
    device: "torch.device | str | int | None",
    counters: "Stats | None" = None,
    strict: bool = True,
    rebuild: Callable[..., None] | None = None,
) -> Any:
    """Attaches this bundle, in the place of any that is attached already."""
    from aotc.runtime.attach.attachment import Attachment
    from aotc.runtime.loader import pick_device
    from aotc.runtime.rank import Rank

    with store_errors(CorruptArtifact), live.pristine():
        gpu = live.subject.device if live.subject.device.type == "cuda" else None
        place = pick_device(manifest, live.subject.known_device or device or gpu)
        rank = Rank(store, manifest, place, lambda: None, stats=counters)
        attachment = Attachment(live.model, rank, rank.stats, strict=strict, rebuild=rebuild)
    detach(live.model)
    attachment.install()
    return live.model


def detach(module: T) -> T:
    """Makes `module`, or each module that it holds, run its Python again, and returns it."""
    from aotc.runtime.attach.attachment import forwards

    for forward in forwards(module):
        forward.remove()
    return module


def stats(model: object) -> dict[str, Any]:
    """How the calls of a loaded or attached model, or of the modules that an object holds, were served.

    `calls` counts them by batch size, or as `dynamic`. `fallbacks` counts each reason for running eagerly,
    and `bypasses` those among them that went around the compiled code.
    """
    from aotc.runtime.attach.attachment import attachments
    from aotc.runtime.stats import Stats, total

    if isinstance(own := getattr(model, "stats", None), Stats):
        return own.snapshot()
    if not (found := {attachment.stats for attachment in attachments(model)}):
        raise UsageError("this model is neither loaded nor attached", "call aotc.load or aotc.attach first")
    return {"bypasses": 0} | total(found)


def _check_device(live: Live, device: "torch.device | str | int | None") -> None:
    known, asked = live.subject.known_device, f"cuda:{device}" if type(device) is int else str(device)
    if known and device is not None and asked.strip().lower() not in (str(known), known.type, f"{known}:0"):
        raise UsageError(
            f"{live.name} is on {known}, and attach does not move it to {asked}", "move it with .to() first"
        )


def _builder(live: Live, store: Store, counters: "Stats", options: dict[str, Any]) -> Callable[..., None]:
    """What `on_miss="build"` does with a call that fell back: builds for it and for those before it."""
    from aotc.api.recorder import Recorder
    from aotc.api.recording import build_recorded

    recorder, tries = Recorder(live.model), itertools.count()

    def rebuild(module: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if next(tries) >= _MOST_BUILDS:
            return
        recorder.add(module, args, kwargs)
        warnings.warn(f"aotc is compiling {live.name} at run time", FallbackWarning, stacklevel=2)
        try:
            result = build_recorded(recorder, replay=False, cache_dir=store.root, **options)
            manifest = result.builds[0].outcome.manifest
            assert manifest is not None
            attach_bundle(
                live_model(live.model), store, manifest, None, counters, strict=False, rebuild=rebuild
            )
            counters.count("builds")
        except Error as error:
            counters.warn_once(f"the build failed: {error.message}")

    return rebuild
