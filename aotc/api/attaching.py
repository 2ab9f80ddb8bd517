"""`attach`, `detach` and `stats`."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from aotc.api.building import build
from aotc.api.subjects import Live, live_model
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

T = TypeVar("T", bound=Callable[..., object])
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
) -> Callable[..., object]:
    """Attaches this bundle, in the place of any that is attached already."""
    from aotc.runtime.attach.attachment import Attachment
    from aotc.runtime.loader import pick_device
    from aotc.runtime.rank import Rank

    with store_errors(CorruptArtifact), live.pristine():
        place = pick_device(manifest, live.subject.known_device or device)
        rank = Rank(store, manifest, place, lambda: None, stats=counters)
        attachment = Attachment(live.model, rank, rank.stats, strict=strict, rebuild=rebuild)
    detach(live.model)
    attachment.install()
    return live.model


def detach(module: T) -> T:
    """Makes `module` run its Python again, and returns it."""
    from aotc.runtime.attach.attachment import attachments

    for attachment in attachments(module):
        attachment.remove()
    return module


def stats(model: object) -> dict[str, Any]:
    """How a loaded or attached model's calls were served.

    `calls` counts them by batch size, or as `dynamic`. `fallbacks` counts each reason for running eagerly.
    """
    from aotc.runtime.attach.attachment import attachments
    from aotc.runtime.stats import Stats

    found = next((attachment.stats for attachment in attachments(model)), getattr(model, "stats", None))
    if not isinstance(found, Stats):
        raise UsageError("this model is neither loaded nor attached", "call aotc.load or aotc.attach first")
    return found.snapshot()


def _builder(live: Live, store: Store, counters: "Stats", options: dict[str, Any]) -> Callable[..., None]:
    """What `on_miss="build"` does with a call that fell back: builds for it and for those before it."""
    calls: list[dict[str, object] | tuple[object, ...]] = []

    def rebuild(args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if len(calls) >= _MOST_BUILDS:
            return
        names = live.subject.signature.names(len(args))
        calls.append(dict(zip(names, args, strict=True), **kwargs) if kwargs else args)
        warnings.warn(f"aotc is compiling {live.name} at run time", FallbackWarning, stacklevel=2)
        try:
            manifest = build(live.model, calls, cache_dir=store.root, **options).builds[0].outcome.manifest
            assert manifest is not None
            attach_bundle(
                live_model(live.model), store, manifest, None, counters, strict=False, rebuild=rebuild
            )
            counters.count("builds")
        except Error as error:
            counters.warn_once(f"the build failed: {error.message}")

    return rebuild
