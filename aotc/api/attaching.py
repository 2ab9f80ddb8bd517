"""`attach`, `detach` and `stats`."""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from aotc.api.building import build
from aotc.api.subjects import Own, live_model
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest
from aotc.cache.query import find_bundle, one_build, store_errors
from aotc.errors import CacheMiss, CorruptArtifact, Error, FallbackWarning, UsageError
from aotc.platform.paths import PathLike
from aotc.recipes.options import nearest
from cache_store import Store

if TYPE_CHECKING:
    from aotc.runtime.stats import Stats

T = TypeVar("T")
_POLICIES = ("error", "eager", "build")
_MOST_BUILDS = 8


def attach(
    module: T,
    *,
    cache_dir: PathLike | None = None,
    on_miss: str | None = None,
    device: Any = None,
    key: str | None = None,
    digest: str | None = None,
    recipe: PathLike | None = None,
    **choices: Any,
) -> T:
    """Makes `module` run the compiled pieces of its bundle, on its live weights, and returns it.

    `on_miss`, else AOTC_ON_MISS, says what happens when no bundle serves the module or a call: `error`,
    `eager` (warn once and run Python) or `build` (also compile for that call). `key`, `digest` and `build`'s
    choices narrow the lookup, and so does `device` for a module with no tensor of its own.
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

    store, own = open_store(cache_dir), live_model(module)
    wanted = one_build({"model": own.name, **choices}, recipe)
    counters = Stats()
    rebuild = _builder(own, store, counters, {"recipe": recipe, **choices}) if policy == "build" else None
    try:
        with own.pristine():
            request = own.request(wanted, own.subject.known_device or device, 1, key, digest)
            manifest = find_bundle(store, request, own.spec, recipe)
    except CacheMiss as miss:
        if policy == "error":
            raise
        detach(module)
        Attachment(module, None, counters, strict=False, miss=miss.message, rebuild=rebuild).install()
        counters.warn_once(miss.message)
        return module
    return attach_bundle(own, store, manifest, device, counters, strict=policy == "error", rebuild=rebuild)


def attach_bundle(
    own: Own, store: Store, manifest: Manifest, device: Any, counters: "Stats | None" = None, **policy: Any
) -> Any:
    """Attaches this bundle, in the place of any that is attached already."""
    from aotc.runtime.attach.attachment import Attachment
    from aotc.runtime.loader import pick_device
    from aotc.runtime.rank import Rank

    with store_errors(CorruptArtifact), own.pristine():
        place = pick_device(manifest, own.subject.known_device or device)
        rank = Rank(store, manifest, place, lambda: None, stats=counters)
        attachment = Attachment(own.model, rank, rank.stats, **policy)
    detach(own.model)
    attachment.install()
    return own.model


def detach(module: T) -> T:
    """Makes `module` run its own Python again, and returns it."""
    from aotc.runtime.attach.attachment import attachments

    for attachment in attachments(module):
        attachment.remove()
    return module


def stats(model: Any) -> dict[str, Any]:
    """How a loaded or attached model's calls were served.

    `calls` counts them by batch size, or as `dynamic`. `fallbacks` counts each reason for running eagerly.
    """
    from aotc.runtime.attach.attachment import attachments
    from aotc.runtime.stats import Stats

    found = [*[attachment.stats for attachment in attachments(model)], getattr(model, "stats", None)][0]
    if not isinstance(found, Stats):
        raise UsageError("this model is neither loaded nor attached", "call aotc.load or aotc.attach first")
    return found.snapshot()


def _builder(own: Own, store: Store, counters: "Stats", choices: dict[str, Any]) -> Callable[..., None]:
    """What `on_miss="build"` does with a call that fell back: builds for it and for those before it."""
    calls: list[dict[str, Any] | tuple[Any, ...]] = []

    def rebuild(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(calls) >= _MOST_BUILDS:
            return
        names = own.subject.signature.names(len(args))
        calls.append(dict(zip(names, args, strict=True), **kwargs) if kwargs else args)
        warnings.warn(f"aotc is compiling {own.name} at run time", FallbackWarning, stacklevel=2)
        try:
            manifest = build(own.model, calls, cache_dir=store.root, **choices).builds[0].outcome.manifest
            assert manifest is not None
            attach_bundle(
                live_model(own.model), store, manifest, None, counters, strict=False, rebuild=rebuild
            )
            counters.count("builds")
        except Error as error:
            counters.warn_once(f"the build failed: {error.message}")

    return rebuild
