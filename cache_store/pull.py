"""Copying bundles from a remote into a cache."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from cache_store import disk, layout, limits, transfer
from cache_store.errors import Invalid, Missing, StoreError
from cache_store.manifest import StoredBundle
from cache_store.remote import Remote, open_remote, read_whole
from cache_store.store import Store
from cache_store.transfer import Offer, OnProgress, Transfer, no_progress
from cache_store.writer import open_writer

Choose = Callable[[list[StoredBundle]], list[StoredBundle]]

_DAMAGED = "delete that file from the remote, and push its bundle again"


def pull(
    store: Store,
    url: str,
    *,
    choose: Choose | None = None,
    digests: Collection[str] = (),
    progress: OnProgress = no_progress,
) -> Transfer:
    """Merge the remote's bundles, or those that `choose` keeps and `digests` pins.

    Without digests, nothing but the connection vouches for the code, so it must be a protected one.
    """
    remote = open_remote(url, protected=not digests)
    offers, refused = _read_offers(remote)
    # A bad manifest stops a pull of everything, but not one that asks for other bundles.
    if refused and not (offers and (choose or digests)):
        raise refused[0]
    if not offers:
        raise StoreError(f"{remote.name} holds no bundles", "check the URL, or push some bundles to it")
    if choose:
        chosen = {bundle.key for bundle in choose([offer.bundle for offer in offers])}
        offers = [offer for offer in offers if offer.bundle.key in chosen]
    offers = transfer.keep_pinned(offers, digests, remote.name)

    with open_writer(store) as writer:

        def fetch(bundle: StoredBundle, name: str) -> Path:
            try:
                return remote.read(name, lambda data: writer.stage(disk.checked(data, bundle.files[name])))
            except Invalid as problem:
                raise transfer.refusal(name, remote.name, problem, _DAMAGED) from None

        done = transfer.merge(
            writer, offers, fetch, pinned=bool(digests), threads=remote.threads, progress=progress
        )
    return replace(done, warnings=(*(f"skipped: {error.message}" for error in refused), *done.warnings))


def read_offer(remote: Remote, key: str) -> Offer:
    return transfer.check_offer(key, read_whole(remote, layout.manifest_name(key), limits.MANIFEST_BYTES))


def _read_offers(remote: Remote) -> tuple[list[Offer], list[StoreError]]:
    def read(key: str) -> Offer | StoreError | None:
        try:
            return read_offer(remote, key)
        except Missing:
            return None  # removed since it was listed
        except Invalid as problem:
            return transfer.refusal(layout.manifest_name(key), remote.name, problem, _DAMAGED)

    keys = remote.keys()
    transfer.check_totals(remote.name, len(keys), 0)
    offers, refused, size = [], [], 0
    for result in transfer.run_all(read, keys, remote.threads):
        if isinstance(result, Offer):
            offers.append(result)
            size += len(result.manifest)
            transfer.check_totals(remote.name, len(offers), size)
        elif result:
            refused.append(result)
    return offers, refused
