"""Copying bundles from a cache to a remote. Objects go first and each manifest last."""

from collections.abc import Callable, Iterable
from pathlib import Path

from cache_store import disk, layout, transfer
from cache_store.errors import Invalid, Missing, StoreError
from cache_store.manifest import StoredBundle
from cache_store.pull import read_offer
from cache_store.remote import Bucket, Folder, Website, encode_index, open_remote, read_index
from cache_store.store import Store
from cache_store.transfer import Offer, OnProgress, Transfer, no_progress
from cache_store.writer import open_writer

_ROUNDS = 10  # how often to write again what another push overwrote


def push(
    store: Store, url: str, prefixes: Iterable[str] = (), progress: OnProgress = no_progress
) -> Transfer:
    """Send these bundles, or all, and only the objects that the remote lacks."""
    remote = open_remote(url)
    if isinstance(remote, Website):
        raise StoreError(f"{remote.name} is read-only", "push to the folder or bucket that the server shows")
    offers = transfer.local_offers(store, prefixes)
    try:
        read_index(remote)
    except Missing:
        pass
    except Invalid as problem:
        hint = "push to an empty folder or prefix, or delete that file"
        raise transfer.refusal(layout.INDEX, remote.name, problem, hint) from None
    if isinstance(remote, Folder):
        return _push_to_folder(store, remote, offers, progress)
    return _push_to_bucket(store, remote, offers, progress)


def _push_to_folder(store: Store, folder: Folder, offers: list[Offer], progress: OnProgress) -> Transfer:
    with open_writer(folder.store) as writer:

        def fetch(bundle: StoredBundle, name: str) -> Path:
            with store.open_file(bundle, name) as file:
                return writer.stage(disk.chunks(file))

        done = transfer.merge(writer, offers, fetch, progress=progress)
        _write_index(folder, writer.write_file)
    return done


def _push_to_bucket(store: Store, bucket: Bucket, offers: list[Offer], progress: OnProgress) -> Transfer:
    held = {offer.bundle.key: whole for offer in offers if (whole := _whole(bucket, offer.bundle.key))}
    present = tuple(held.values())
    wanted = [offer for offer in offers if offer.bundle.key not in held]
    owners = {name: offer.bundle for offer in wanted for name in offer.bundle.files}
    objects = [name for name in sorted(owners) if layout.OBJECT.fullmatch(name)]
    sizes = transfer.run_all(bucket.size, objects, bucket.threads)
    lacking = [
        name for name, size in zip(objects, sizes, strict=True) if size != owners[name].files[name].size
    ]
    sent = [*lacking, *(owners.keys() - set(objects))]

    def send(name: str) -> None:
        with store.open_file(owners[name], name):
            bucket.upload(name, store.root / name)

    done = 0
    for _ in transfer.run_all(send, lacking, bucket.threads):
        done += 1
        progress(done, len(sent))
    for offer in wanted:
        documents = [name for name in offer.bundle.files if not layout.OBJECT.fullmatch(name)]
        held[offer.bundle.key] = _publish(bucket, offer, documents, send)
        done += len(documents)
        progress(done, len(sent))
    _write_index(bucket, bucket.upload)
    return Transfer(
        added=tuple(held[offer.bundle.key] for offer in wanted),
        present=present,
        files=len(sent),
        bytes=sum(owners[name].files[name].size for name in sent),
        warnings=transfer.other_builds(offers, held, bucket.name),
    )


def _publish(bucket: Bucket, offer: Offer, documents: list[str], send: Callable[[str], None]) -> StoredBundle:
    """A bucket has no locks, so two builds of one key can mix. Whoever writes last sees that and mends it."""
    key = offer.bundle.key
    for _ in range(_ROUNDS):
        if whole := _whole(bucket, key):
            return whole
        for name in documents:
            send(name)
        bucket.upload(layout.manifest_name(key), offer.manifest)
    raise StoreError(f"bundle {key[:12]} in {bucket.name} does not read back as it was written", "push again")


def _whole(bucket: Bucket, key: str) -> StoredBundle | None:
    """The bucket's bundle, if its documents match their digests and its objects their sizes."""
    try:
        bundle = read_offer(bucket, key).bundle
    except Invalid:
        return None

    def matches(name: str) -> bool:
        entry = bundle.files[name]
        if layout.OBJECT.fullmatch(name):
            return bucket.size(name) == entry.size
        try:
            return bucket.read(name, lambda data: disk.measure(disk.checked(data, entry))) == entry
        except Invalid:
            return False

    return bundle if all(transfer.run_all(matches, list(bundle.files), bucket.threads)) else None


def _write_index(remote: Folder | Bucket, write: Callable[[str, bytes], None]) -> None:
    """List again after writing, in case this write replaced the longer list of another push."""
    written = None
    while (keys := remote.keys()) != written:
        write(layout.INDEX, encode_index(keys))
        written = keys
