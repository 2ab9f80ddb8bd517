"""Reading a cache. Nothing here takes a lock or writes."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from cache_store import disk, layout, limits, manifest
from cache_store.errors import UPGRADE, Damaged, Invalid, NewerFormat, StoreError, TooNew
from cache_store.manifest import Action, FileEntry, StoredBundle
from cache_store.sealed import unseal


class Store:
    """The cache in one folder, which need not exist yet."""

    def __init__(self, root: Path) -> None:
        self.root = Path(root).absolute()

    def command(self, *words: str) -> str:
        """An aotc command for a hint, which acts on this cache wherever it is typed."""
        return shlex.join(["aotc", *words, "--cache-dir", str(self.root)])

    def is_cache(self) -> bool:
        """Whether aotc wrote here, or bundles were copied or unpacked here."""
        return self.is_tagged() or bool(self.scan()[0])

    def is_tagged(self) -> bool:
        """Whether aotc has tagged this folder. Another program's CACHEDIR.TAG does not count."""
        return _is_our_tag(self.root / layout.TAG) or _is_our_tag(self.root / layout.BUNDLES / layout.TAG)

    def keys(self) -> list[str]:
        """Every bundle's key in order, whole or not."""
        try:
            return [name for name in disk.names_in(self.root / layout.BUNDLES) if layout.is_hash(name)]
        except OSError as error:
            raise StoreError(
                f"cannot read the cache {self.root}: {error.strerror}",
                "check the folder's owner and permissions",
            ) from error

    def resolve(self, prefix: str) -> str:
        """The one key that starts with `prefix`."""
        typed, keys = prefix.strip().lower(), self.keys()
        matches = [key for key in keys if typed and key.startswith(typed)]
        if not matches:
            raise StoreError(
                f"no bundle in {self.root} has a key that starts with {prefix!r}",
                f"`{self.command('inspect')}` lists the keys",
            )
        if len(matches) > 1:
            shown = ", ".join(key[: len(typed) + 8] for key in matches[:5])
            raise StoreError(f"{len(matches)} keys start with {prefix!r}", f"type more of one: {shown}")
        return matches[0]

    def read(self, key: str) -> StoredBundle:
        """A bundle's manifest, checked against its own checksum."""
        return self.read_manifest(key)[0]

    def read_manifest(self, key: str) -> tuple[StoredBundle, bytes]:
        """As `read`, with the manifest's bytes."""
        require_hash(key, "key")
        with self._blaming(key, layout.manifest_name(key)) as path:
            data = disk.read_small(path, limits.MANIFEST_BYTES)
            return manifest.decode(key, data), data

    def scan(self) -> tuple[list[StoredBundle], list[Damaged]]:
        """Every manifest that can be read, and the reason for each that cannot."""
        bundles, damaged = [], []
        for key in self.keys():
            try:
                bundles.append(self.read(key))
            except Damaged as error:
                # A bundle that was removed after the listing is gone, not damaged.
                if os.path.lexists(self.root / layout.bundle_folder(key)):
                    damaged.append(error)
        return bundles, damaged

    def verify(self, key: str) -> list[Damaged]:
        """Check every byte of a bundle."""
        try:
            bundle = self.read(key)
        except Damaged as error:
            return [error]
        damaged = []
        for name in bundle.files:
            try:
                self.open_file(bundle, name).close()
            except Damaged as error:
                damaged.append(error)
        return damaged

    def read_file(self, bundle: StoredBundle, name: str) -> bytes:
        """One of a bundle's files. The digest was checked on these very bytes."""
        with self._blaming(bundle.key, name) as path:
            entry = _entry(bundle, name)
            with disk.open_regular(path) as file:
                disk.check_size(os.fstat(file.fileno()).st_size, entry)
                return b"".join(disk.checked(disk.chunks(file), entry))

    def open_file(self, bundle: StoredBundle, name: str) -> BinaryIO:
        """One of a bundle's files, at its start. The digest was checked on this very open file."""
        with self._blaming(bundle.key, name) as path:
            entry = _entry(bundle, name)
            file = disk.open_regular(path)
            try:
                disk.check_file(file, entry)
            except BaseException:
                file.close()
                raise
            return file

    def read_action(self, action: str) -> Action | None:
        """What an action made, if its record is whole. Only a writer checks the object and holds it."""
        require_hash(action, "action")
        try:
            record = unseal(disk.read_small(self.root / layout.action_name(action), limits.ACTION_BYTES))
            return manifest.decode_action(record) if record.get("action") == action else None
        except Invalid:
            return None

    @contextmanager
    def _blaming(self, key: str, name: str) -> Iterator[Path]:
        path = self.root / name
        try:
            yield path
        except TooNew as problem:
            raise NewerFormat(key, path, str(problem), UPGRADE) from None
        except Invalid as problem:
            remove = self.command("cache", "rm", key[:12])
            repair = f"build, import or pull the bundle again to repair it, or run `{remove}`"
            raise Damaged(key, path, str(problem), repair) from None


def require_hash(value: str, what: str) -> None:
    if not layout.is_hash(value):
        raise StoreError(f"{value!r} is not a valid {what}", "expected 64 hexadecimal digits")


def _entry(bundle: StoredBundle, name: str) -> FileEntry:
    if name not in bundle.files:
        raise Invalid("is not listed in its bundle's manifest")
    return bundle.files[name]


def _is_our_tag(path: Path) -> bool:
    try:
        return b"aotc cache" in disk.read_small(path, limits.KIB)
    except Invalid:
        return False
