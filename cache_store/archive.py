"""Bundles in one tar file: export and import."""

import gzip
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from cache_store import disk, layout, limits, tar, transfer
from cache_store.errors import Invalid, Missing, StoreError, writing
from cache_store.manifest import FileEntry, StoredBundle
from cache_store.store import Store
from cache_store.transfer import Offer, OnProgress, Transfer, no_progress
from cache_store.writer import Writer, open_writer

_AGAIN = "nothing was imported; copy the archive again, or make a new one with `aotc export`"
_GZIP_MAGIC = b"\x1f\x8b"


def export_archive(
    store: Store, prefixes: Iterable[str], output: Path, progress: OnProgress = no_progress
) -> Transfer:
    """Write these bundles, or all, to a tar file. The same bundles give the same bytes."""
    offers = transfer.local_offers(store, prefixes)
    owners = {name: offer.bundle for offer in offers for name in offer.bundle.files}

    def content() -> Iterator[bytes]:
        for offer in offers:
            yield from tar.pack(layout.manifest_name(offer.bundle.key), len(offer.manifest), [offer.manifest])
        for done, (name, bundle) in enumerate(sorted(owners.items()), 1):
            with store.open_file(bundle, name) as file:
                yield from tar.pack(name, bundle.files[name].size, disk.chunks(file))
            progress(done, len(owners))
        yield tar.END

    with writing(output):
        if output.exists() and not output.is_file():
            raise StoreError(f"{output} is not a regular file", "name the archive, as in `-o bundles.tar`")
        final = Path(os.path.realpath(output))
        disk.make_folder(final.parent)
        partial = final.with_name(f".aotc-{os.urandom(8).hex()}.partial")
        try:
            disk.write_new(partial, content())
            size = partial.stat().st_size
            disk.move_into_place(partial, final)
        finally:
            disk.discard(partial)
    return Transfer(tuple(offer.bundle for offer in offers), (), len(owners), size)


def import_archives(
    store: Store, paths: Sequence[Path], digests: Collection[str] = (), progress: OnProgress = no_progress
) -> Transfer:
    """Check every archive, then merge their bundles, or exactly those with the pinned digests."""
    with ExitStack() as stack:
        archives = [stack.enter_context(open_archive(path)) for path in paths]
        offered = (offer for archive in archives for offer in archive.offers)
        offers = transfer.keep_pinned(offered, digests, ", ".join(map(str, paths)))
        taken = {offer.bundle.digest for offer in offers}
        writer = stack.enter_context(open_writer(store))
        staged: dict[tuple[str, FileEntry], Path] = {}
        for archive in archives:
            staged |= _stage(archive, taken, writer, progress)
        return transfer.merge(
            writer, offers, lambda bundle, name: staged[name, bundle.files[name]], pinned=bool(digests)
        )


@dataclass(frozen=True)
class Archive:
    """An open tar file whose manifests are valid and agree with its listing."""

    path: Path
    file: BinaryIO
    members: dict[str, tar.Member]
    offers: list[Offer]

    def content(self, name: str) -> Iterator[bytes]:
        member = self.members[name]
        with _reading(self.path):
            yield from tar.content(self.file, member.offset, member.size)


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with ExitStack() as stack:
        with _reading(path):
            try:
                file = stack.enter_context(disk.open_regular(path))
            except Invalid as problem:
                raise StoreError(f"{path} {problem}", "name a file that `aotc export` wrote") from None
            if os.pread(file.fileno(), len(_GZIP_MAGIC), 0) == _GZIP_MAGIC:
                file = cast(BinaryIO, stack.enter_context(gzip.GzipFile(fileobj=file)))
            archive = Archive(path, file, _list(file, str(path)), [])
        for name in archive.members:
            if key := layout.manifest_key(name):
                with _blaming(name, path):
                    archive.offers.append(transfer.check_offer(key, b"".join(archive.content(name))))
                _check_listing(archive, archive.offers[-1].bundle)
        yield archive


def _list(file: BinaryIO, source: str) -> dict[str, tar.Member]:
    """The files that a bundle could need. Others, as in a whole cache packed by hand, are never read."""
    members: dict[str, tar.Member] = {}
    manifests = manifest_bytes = 0
    for member in tar.members(file):
        name = member.name
        if name in members:
            raise Invalid(f"holds {name} twice")
        if layout.manifest_key(name):
            if member.size > limits.MANIFEST_BYTES:
                raise Invalid(f"holds {name} at over the limit of {limits.describe(limits.MANIFEST_BYTES)}")
            manifests, manifest_bytes = manifests + 1, manifest_bytes + member.size
            transfer.check_totals(source, manifests, manifest_bytes)
        if layout.OBJECT.fullmatch(name) or layout.DOCUMENT.fullmatch(name):
            members[name] = member
    if not manifests:
        raise Invalid("holds no bundles")
    for name in members:
        if (document := layout.DOCUMENT.fullmatch(name)) and layout.manifest_name(
            document["key"]
        ) not in members:
            raise Invalid(f"holds {name} without its manifest")
    return members


def _check_listing(archive: Archive, bundle: StoredBundle) -> None:
    for name, entry in bundle.files.items():
        with _blaming(name, archive.path):
            if name not in archive.members:
                raise Missing
            disk.check_size(archive.members[name].size, entry)


def _stage(
    archive: Archive, digests: set[str], writer: Writer, progress: OnProgress
) -> dict[tuple[str, FileEntry], Path]:
    """Check and stage every file of these bundles, in the archive's order because gzip cannot seek back."""
    bundles = [offer.bundle for offer in archive.offers if offer.bundle.digest in digests]
    entries = {name: entry for bundle in bundles for name, entry in bundle.files.items()}
    staged = {}
    for done, name in enumerate((name for name in archive.members if name in entries), 1):
        with _blaming(name, archive.path):
            staged[name, entries[name]] = writer.stage(disk.checked(archive.content(name), entries[name]))
        progress(done, len(entries))
    return staged


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Invalid as problem:
        raise StoreError(f"{path} {problem}", _AGAIN) from None
    except (OSError, EOFError, zlib.error) as error:
        raise StoreError(f"{path} cannot be read: {error}", _AGAIN) from error


@contextmanager
def _blaming(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Invalid as problem:
        raise transfer.refusal(name, str(path), problem, _AGAIN) from None
