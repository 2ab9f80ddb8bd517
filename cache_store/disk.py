"""Reads that trust nothing about a file, and writes that survive a crash."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cache_store import limits
from cache_store.errors import Invalid, Missing
from cache_store.manifest import FileEntry

CHUNK = limits.MIB


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise Missing from None
    except OSError as error:
        raise Invalid(f"cannot be read: {error.strerror}") from None


def open_regular(path: Path) -> BinaryIO:
    """Open a plain file, or raise Invalid. Without O_NONBLOCK, opening a named pipe would wait forever."""
    with _reading():
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Invalid("is not a regular file")
    return os.fdopen(descriptor, "rb")


def read_small(path: Path, limit: int) -> bytes:
    with open_regular(path) as file, _reading():
        size = os.fstat(file.fileno()).st_size
        if size > limit:
            raise Invalid(f"is over the limit of {limits.describe(limit)}")
        return file.read(size)


def chunks(file: BinaryIO) -> Iterator[bytes]:
    with _reading():
        while chunk := file.read(CHUNK):
            yield chunk


def read_chunks(path: Path) -> Iterator[bytes]:
    with open_regular(path) as file:
        yield from chunks(file)


def measure(content: Iterable[bytes]) -> FileEntry:
    digest, size = hashlib.sha256(), 0
    for chunk in content:
        digest.update(chunk)
        size += len(chunk)
    return FileEntry(digest.hexdigest(), size)


def checked(content: Iterable[bytes], entry: FileEntry) -> Iterator[bytes]:
    """Pass `content` on, and raise Invalid as soon as it is known not to be `entry`."""
    digest, size = hashlib.sha256(), 0
    for chunk in content:
        size += len(chunk)
        if size > entry.size:
            raise Invalid(f"is longer than the {entry.size} bytes that its manifest says")
        digest.update(chunk)
        yield chunk
    check_size(size, entry)
    if digest.hexdigest() != entry.sha256:
        raise Invalid("does not match the digest in its manifest")


def check_size(size: int, entry: FileEntry) -> None:
    if size != entry.size:
        raise Invalid(f"has {size} bytes, and its manifest says {entry.size}")


def check_file(file: BinaryIO, entry: FileEntry) -> None:
    """Raise Invalid unless the open file is `entry`. Leaves it at its start."""
    with _reading():
        check_size(os.fstat(file.fileno()).st_size, entry)
        for _ in checked(chunks(file), entry):
            pass
        file.seek(0)


def write_new(path: Path, content: Iterable[bytes]) -> None:
    """Create a file that nobody can see yet, and sync it. The umask alone decides who may read it."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        for chunk in content:
            rest = memoryview(chunk)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents so that a power cut does not lose them."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def move_into_place(staged: Path, path: Path) -> None:
    """Show a synced file or folder under its final name, in one step."""
    make_folder(path.parent)
    os.replace(staged, path)
    sync_folder(path.parent)


def names_in(folder: Path) -> list[str]:
    """A folder's entries in order, or none if it does not exist."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def discard(path: Path) -> None:
    """Delete as much of a file or folder as can be deleted, following no link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
