"""What import, pull and push share: checking bundles from elsewhere, and merging them into a cache."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cache_store import layout, limits, manifest
from cache_store.errors import UPGRADE, Invalid, StoreError, TooNew
from cache_store.manifest import StoredBundle
from cache_store.store import Store
from cache_store.writer import Writer

T = TypeVar("T")
R = TypeVar("R")

OnProgress = Callable[[int, int], None]  # files done, files in all


def no_progress(done: int, total: int) -> None:
    """For a caller that shows none."""


@dataclass(frozen=True)
class Offer:
    """A bundle that is somewhere else, with a manifest that passed its checks."""

    bundle: StoredBundle
    manifest: bytes


@dataclass(frozen=True)
class Transfer:
    """The bundles as the destination now holds them, and how much was copied to it."""

    added: tuple[StoredBundle, ...]
    present: tuple[StoredBundle, ...]
    files: int
    bytes: int
    warnings: tuple[str, ...] = ()


def check_offer(key: str, data: bytes) -> Offer:
    bundle = manifest.decode(key, data)
    manifest.check_depth(bundle)
    return Offer(bundle, data)


def refusal(name: str, source: str, problem: Invalid, hint: str) -> StoreError:
    return StoreError(f"{name} in {source} {problem}", UPGRADE if isinstance(problem, TooNew) else hint)


def check_totals(source: str, bundles: int, manifest_bytes: int) -> None:
    """Refuse more manifests than one transfer may hold in memory."""
    hint = "divide the bundles between several archives or remotes"
    if bundles > limits.TRANSFER_BUNDLES:
        raise StoreError(f"{source} holds more than the limit of {limits.TRANSFER_BUNDLES:,} bundles", hint)
    if manifest_bytes > limits.TRANSFER_MANIFEST_BYTES:
        limit = limits.describe(limits.TRANSFER_MANIFEST_BYTES)
        raise StoreError(f"the manifests in {source} total over the limit of {limit}", hint)


def local_offers(store: Store, prefixes: Iterable[str]) -> list[Offer]:
    """The bundles that these key prefixes name, or all of them, in the order of their keys."""
    keys = sorted({store.resolve(prefix) for prefix in prefixes}) or store.keys()
    if not keys:
        raise StoreError(f"{store.root} holds no bundles", "build one first, or check --cache-dir")
    offers = [Offer(*store.read_manifest(key)) for key in keys]
    check_totals(str(store.root), len(offers), sum(len(offer.manifest) for offer in offers))
    return offers


def keep_pinned(offers: Iterable[Offer], digests: Collection[str], source: str) -> list[Offer]:
    """Exactly the bundles with these digests, or all of them if there is no pin."""
    kept = [offer for offer in offers if not digests or offer.bundle.digest in digests]
    if absent := sorted(set(digests) - {offer.bundle.digest for offer in kept}):
        raise StoreError(
            f"no bundle in {source} has the pinned digest {absent[0]}",
            "it is absent, or was rebuilt or altered: compare with the digest that `aotc build` printed",
        )
    return kept


def merge(
    writer: Writer,
    offers: Sequence[Offer],
    fetch: Callable[[StoredBundle, str], Path],
    *,
    pinned: bool = False,
    threads: int = 1,
    progress: OnProgress = no_progress,
) -> Transfer:
    """Add the bundles that the cache lacks. `fetch` returns a checked file from `writer.stage`.

    No bundle appears until every file has arrived. Objects are kept as they come, so a second try resumes.
    """
    store = writer.store
    wanted: dict[str, Offer] = {}
    held: dict[str, StoredBundle] = {}
    for offer in offers:
        key = offer.bundle.key
        writer.hold(layout.bundle_folder(key))
        if key not in held:
            if store.verify(key):
                wanted[key] = offer
            held[key] = offer.bundle if key in wanted else store.read(key)
    if pinned:
        _require_same(store, offers, held)

    owners = {name: offer.bundle for offer in wanted.values() for name in offer.bundle.files}
    lacking = [name for name in sorted(owners) if not (_is_object(name) and writer.find_object(name))]

    def bring(name: str) -> Path:
        staged = fetch(owners[name], name)
        if _is_object(name):
            writer.place(staged, name)
        return staged

    staged = dict(zip(lacking, run_all(bring, lacking, threads, progress), strict=True))
    for offer in wanted.values():
        _require_sizes(store, offer.bundle)
    for key, offer in wanted.items():
        for action, (name, info) in offer.bundle.actions.items():
            if writer.find_action(action) is None:
                writer.record_action(action, name, info)
        documents = {name: staged[name] for name in offer.bundle.files if not _is_object(name)}
        held[key] = writer.install(key, offer.manifest, documents)
    if pinned:
        _require_same(store, offers, held)  # a build may have published one of these keys meanwhile
    return Transfer(
        added=tuple(held[key] for key in wanted),
        present=tuple(bundle for key, bundle in held.items() if key not in wanted),
        files=len(lacking),
        bytes=sum(owners[name].files[name].size for name in lacking),
        warnings=other_builds(offers, held, str(store.root)),
    )


def other_builds(offers: Iterable[Offer], held: dict[str, StoredBundle], place: str) -> tuple[str, ...]:
    """A warning for each key under which the destination kept its own bundle."""
    return tuple(
        f"{place} keeps its own build of {bundle.key[:12]}, with digest {held[bundle.key].digest}"
        for bundle in (offer.bundle for offer in offers)
        if held[bundle.key].digest != bundle.digest
    )


def run_all(
    work: Callable[[T], R], items: Sequence[T], threads: int, progress: OnProgress = no_progress
) -> Iterator[R]:
    """Results in order. After a failure or Ctrl-C, work that has not begun is dropped."""
    pool = ThreadPoolExecutor(threads)
    try:
        for done, result in enumerate(pool.map(work, items) if threads > 1 else map(work, items), 1):
            progress(done, len(items))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _is_object(name: str) -> bool:
    return name.startswith(layout.OBJECTS)


def _require_same(store: Store, offers: Iterable[Offer], held: dict[str, StoredBundle]) -> None:
    for offer in offers:
        key = offer.bundle.key
        if held[key].digest != offer.bundle.digest:
            raise StoreError(
                f"{store.root} has bundle {key[:12]} with digest {held[key].digest}, "
                f"not the pinned {offer.bundle.digest}",
                f"run `{store.command('cache', 'rm', key[:12])}` first",
            )


def _require_sizes(store: Store, bundle: StoredBundle) -> None:
    """An object that was not fetched for this bundle has not been held to this manifest yet."""
    for name, entry in bundle.files.items():
        if _is_object(name) and (store.root / name).stat().st_size != entry.size:
            raise StoreError(
                f"the manifest of bundle {bundle.key[:12]} gives the wrong size for {name}",
                "build the bundle again, and ship that",
            )
