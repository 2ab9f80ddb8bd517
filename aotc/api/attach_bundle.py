"""Opens a bundle that has been chosen for a live model, and attaches it."""

from typing import TYPE_CHECKING, Any

from aotc.api.subjects import Live
from aotc.cache.manifest import Manifest
from aotc.cache.query import store_errors
from aotc.errors import CorruptArtifact
from cache_store import Store

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank
    from aotc.runtime.stats import Stats


def open_rank(live: Live, store: Store, manifest: Manifest, device: Any, stats: "Stats | None") -> "Rank":
    """The bundle's code, on the device that the model's tensors are on, or else on `device`."""
    from aotc.runtime.loader import pick_device
    from aotc.runtime.rank import Rank

    with store_errors(CorruptArtifact):
        gpu = live.subject.device if live.subject.device.type == "cuda" else None
        place = pick_device(manifest, live.subject.known_device or device or gpu)
        return Rank(store, manifest, place, lambda: None, stats=stats)


def attach_bundle(
    live: Live, store: Store, manifest: Manifest, device: Any, stats: "Stats | None" = None
) -> Any:
    """Attaches this bundle, in the place of any that is attached already. A call that it refuses raises."""
    from aotc.runtime.attach.attachment import Attachment

    rank = open_rank(live, store, manifest, device, stats)
    Attachment(live.model, rank.stats, strict=True).serve(rank)
    return live.model
