"""`load`: look in the cache, then call the runtime."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from aotc.api.attach_bundle import attach_bundle
from aotc.api.read_ahead import reading_ahead
from aotc.api.subjects import Absent, Live, Pretrained, is_live, live_model, model_to_load
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest, read_manifest
from aotc.cache.query import find_bundle, one_build, store_errors
from aotc.errors import CacheMiss, CorruptArtifact, Error, UsageError
from aotc.platform.collector import seldom_collecting
from aotc.platform.paths import PathLike
from aotc.platform.world import world_size
from cache_store import Store

if TYPE_CHECKING:
    import torch


@seldom_collecting()
def load(
    model: PathLike | Callable[..., object] | None = None,
    *,
    cache_dir: PathLike | None = None,
    device: "torch.device | str | int | None" = None,
    key: str | None = None,
    digest: str | None = None,
    weights: "PathLike | Mapping[str, torch.Tensor] | None" = None,
    max_model_len: int | None = None,
    kv_cache_bytes: int | None = None,
    kv_cache_fraction: float | None = None,
    prefix_caching: bool = True,
    attention: str | Callable[..., "torch.Tensor"] | None = None,
    recipe: PathLike | None = None,
    **options: object,
) -> Any:
    """The model, running from the best bundle that this machine can take. Nothing is traced or compiled.

    `device`, `key` and any of `build`'s options narrow the lookup, and `digest` pins a manifest. `weights` is
    a folder, a state dict or `"random"`, in place of the checkpoint. `attention` is a backend's name or a
    function, in place of the bundle's. Raises CacheMiss if no bundle serves.

    A module that traced whole needs no source: give its `weights`, and its name or only its `key`.
    """
    store = open_store(cache_dir)
    subject: Pretrained | Live | Absent | None = live_model(model) if is_live(model) else None
    if model is None and key is not None:
        with store_errors(CacheMiss):
            subject = Absent.of(read_manifest(store, store.resolve(key)))
    backend = None if callable(attention) else attention
    wanted = one_build({"model": subject.name if subject else model, "attention": backend, **options}, recipe)
    named = subject or model_to_load(wanted["model"])
    if isinstance(named, Live):
        device = device or named.subject.known_device

    @cache
    def find() -> Manifest:
        query = named.query(wanted, device, world_size(), key, digest)
        if query.ranks != world_size():
            raise CacheMiss(
                f"tp times pp is {query.ranks}, but the world size is {world_size()}",
                f"start the ranks with torchrun --nproc-per-node {query.ranks}",
            )
        return find_bundle(store, query, named.spec, recipe)

    ahead = (
        reading_ahead(find, store, named.files, weights) if isinstance(named, Pretrained) else nullcontext()
    )
    with ahead, store_errors(CorruptArtifact):
        from aotc.runtime.loader import load_bundle, load_module

        if isinstance(named, Pretrained):
            return load_bundle(
                find,
                store,
                named.files,
                device=device,
                weights=weights,
                max_model_len=max_model_len,
                kv_cache_bytes=kv_cache_bytes,
                kv_cache_fraction=kv_cache_fraction,
                prefix_caching=prefix_caching,
                attention=attention if callable(attention) else wanted.get("attention"),
            )
        if max_model_len or kv_cache_bytes or attention:
            raise UsageError("max_model_len, kv_cache_bytes and attention are for decoders", "leave them out")
        if kv_cache_fraction or not prefix_caching:
            raise UsageError("kv_cache_fraction and prefix_caching are for decoders", "leave them out")
        with named.pristine():
            manifest = find()
        if isinstance(named, Live) and weights is None:
            return _load_live(named, store, manifest, device)
        if isinstance(weights, Mapping | None):
            _check_unsaved(manifest, weights or {})
        return load_module(store, manifest, device, weights)


def _load_live(
    live: Live, store: Store, manifest: Manifest, device: "torch.device | str | int | None"
) -> object:
    """A module that traced whole, run on its tensors and apart from it. Any other is attached."""
    from aotc.runtime.attach.live import borrowed_tensors
    from aotc.runtime.loader import pick_device
    from aotc.runtime.rank import Rank
    from aotc.runtime.tasks.module import Standalone
    from aotc.runtime.weights.checkpoint import Checkpoint

    if manifest.programs == ("forward",) and hasattr(live.model, "state_dict"):
        # The rank's program says which tensors it needs, and it asks for them only when it makes an executor.
        tensors: Mapping[str, torch.Tensor] | None = None
        place = pick_device(manifest, device)
        rank = Rank(store, manifest, place, lambda: Checkpoint.from_tensors(tensors or {}, "the state dict"))
        tensors = borrowed_tensors(rank.program("forward"), live.model)
        if tensors is not None:
            return Standalone(rank)
    return attach_bundle(live, store, manifest, device)


def _check_unsaved(manifest: Manifest, weights: Mapping[str, object]) -> None:
    if missing := [name for name in manifest.report.get("unsaved", ()) if name not in weights]:
        entries = ", ".join(f"{name!r}: ..." for name in missing)
        raise Error(
            f"{manifest.identity.name} also reads {', '.join(missing)}, "
            "which neither the state dict nor the bundle holds",
            f"add each tensor by name, as in weights={{**state_dict, {entries}}}",
        )
