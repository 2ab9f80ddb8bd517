"""`attach`, `detach` and `stats`."""

import inspect
from typing import TYPE_CHECKING, Any, TypeVar

from aotc.api.attach_bundle import open_rank
from aotc.api.attach_settings import AttachSettings, is_disabled, policy_of
from aotc.api.subjects import live_model
from aotc.errors import CacheMiss, UsageError
from aotc.platform.paths import PathLike

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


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
    if is_disabled():
        return module
    from aotc.api.on_demand import OnDemand
    from aotc.runtime.attach.attachment import Attachment
    from aotc.runtime.stats import Stats

    chosen = {"cache_dir": cache_dir, "device": device, "key": key, "digest": digest, "recipe": recipe}
    settings, live = AttachSettings.of(policy_of(on_miss, "error"), chosen | options), live_model(module)
    if settings.policy == "build":
        attachment = OnDemand(settings, module, Stats()).attachment
    else:
        attachment = Attachment(module, Stats(), strict=settings.policy == "error")
    try:
        manifest = settings.find(live, live.subject.known_device)
    except CacheMiss as miss:
        if attachment.strict:
            raise
        attachment.miss = CacheMiss(miss.message, miss.hint)
        attachment.serve(None)
        attachment.stats.warn_once(miss.message)
    else:
        attachment.serve(open_rank(live, settings.store, manifest, device, attachment.stats))
    return module


def detach(module: T) -> T:
    """Makes `module`, or each module that it holds, run its Python again, and returns it."""
    from aotc.runtime.attach.attachment import ON_DEMAND, forwards
    from aotc.runtime.attach.functions import release

    release(module)
    for forward in forwards(module):
        forward.release()
    ON_DEMAND.difference_update([each for each in ON_DEMAND if each.model is module])
    return module


def stats(model: object) -> dict[str, Any]:
    """How the calls of a loaded or attached model, or of the modules that an object holds, were served.

    `calls` counts them by batch size, or as `dynamic`. `fallbacks` counts each reason for running eagerly,
    and `bypasses` the calls that went around the compiled code. `builds` counts those at run time.
    """
    from aotc.runtime.attach.attachment import attachments
    from aotc.runtime.stats import Stats, total

    if isinstance(own := getattr(model, "stats", None), Stats):
        return ({"bypasses": 0, "builds": 0} if inspect.isroutine(model) else {}) | own.snapshot()
    if not (found := attachments(model)):
        raise UsageError(
            "this model is neither loaded nor attached",
            "call aotc.load, attach or compile first, and again if its modules have been replaced",
        )
    for attachment in found:
        attachment.notice_newcomers()
    return {"bypasses": 0, "builds": 0} | total({attachment.stats for attachment in found})
