"""Listing a tar file that may be hostile, and writing one that depends on its content alone.

tarfile's own reader loads extended headers of any size, and takes a damaged header for the archive's end.
The manual promises to refuse both, so the archive is walked here and tarfile parses each header.
"""

import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from cache_store import disk, limits
from cache_store.errors import Invalid

BLOCK = tarfile.BLOCKSIZE
END = bytes(2 * BLOCK)

_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE)


@dataclass(frozen=True)
class Member:
    name: str
    offset: int
    size: int


def pack(name: str, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
    """One file of an archive. TarInfo's defaults hold no time and no owner."""
    info = tarfile.TarInfo(name)
    info.size = size
    yield info.tobuf(tarfile.PAX_FORMAT)
    yield from content
    yield bytes(-size % BLOCK)


def members(file: BinaryIO) -> Iterator[Member]:
    """The archive's plain files. Raises Invalid at a link, a device, or a path that leads outside."""
    offset, extended = 0, dict[str, str]()
    for _ in range(limits.ARCHIVE_ENTRIES):
        header = b"".join(content(file, offset, BLOCK))
        if header == bytes(BLOCK):
            if b"".join(content(file, offset, len(END))) != END:
                raise Invalid(f"has a damaged header at byte {offset}")
            return
        info = _parse_header(header, offset)
        offset += BLOCK
        if info.type in _EXTENSIONS:
            size = info.size
            extended = _parse_extension(file, info, offset)
        else:
            name = _clean_name(extended.get("path", info.name))
            size = 0 if info.isdir() else _file_size(info, name, extended)
            extended = {}
            if offset + size > limits.ARCHIVE_BYTES:
                raise Invalid(f"is over the limit of {limits.describe(limits.ARCHIVE_BYTES)}")
            if not info.isdir():
                yield Member(name, offset, size)
        offset += size + -size % BLOCK
    raise Invalid(f"has more than the limit of {limits.ARCHIVE_ENTRIES:,} entries")


def content(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    file.seek(offset)
    while size:
        chunk = file.read(min(size, disk.CHUNK))
        if not chunk:
            raise Invalid("is cut short, or is not a tar file")
        size -= len(chunk)
        yield chunk


def _parse_header(header: bytes, offset: int) -> tarfile.TarInfo:
    try:
        info = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        if info.size >= 0:
            return info
    except tarfile.HeaderError:
        pass
    raise Invalid(f"has a damaged header at byte {offset}" if offset else "is not a tar file")


def _parse_extension(file: BinaryIO, info: tarfile.TarInfo, offset: int) -> dict[str, str]:
    """What an extended header says about the next entry: a long path, or a large size."""
    if info.size > limits.ARCHIVE_HEADER_BYTES:
        raise Invalid(f"has a header over the limit of {limits.describe(limits.ARCHIVE_HEADER_BYTES)}")
    text = b"".join(content(file, offset, info.size)).decode(errors="replace")
    if info.type == tarfile.GNUTYPE_LONGNAME:
        return {"path": text.rstrip("\0")}
    if info.type == tarfile.XGLTYPE:
        return {}
    records = (line.partition(" ")[2].partition("=") for line in text.split("\n"))  # "LENGTH key=value"
    return {key: value for key, _, value in records}


def _clean_name(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts:
        raise Invalid(f"holds {name[:200]!r}, which leads outside the cache")
    if len(name) > limits.ARCHIVE_PATH_LENGTH:
        raise Invalid(f"holds a path over the limit of {limits.ARCHIVE_PATH_LENGTH:,} characters")
    return "/".join(parts)


def _file_size(info: tarfile.TarInfo, name: str, extended: dict[str, str]) -> int:
    if info.type not in _FILES:
        raise Invalid(f"holds {name[:200]!r}, which is a link or a special file")
    digits = extended.get("size", str(info.size))
    if not (digits.isascii() and digits.isdigit() and len(digits) < 30):
        raise Invalid(f"gives no valid size for {name[:200]!r}")
    if int(digits) > limits.OBJECT_BYTES:
        raise Invalid(f"holds {name[:200]!r} at over the limit of {limits.describe(limits.OBJECT_BYTES)}")
    return int(digits)
