"""A bundle's manifest: the digest and size of every file that it needs."""

import hashlib
import reprlib
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from cache_store import layout, limits
from cache_store.errors import Invalid
from cache_store.sealed import seal, unseal

Action = tuple[str, dict[str, Any]]  # the object that an action made, and what its maker noted


@dataclass(frozen=True)
class FileEntry:
    sha256: str
    size: int


@dataclass(frozen=True)
class StoredBundle:
    """A manifest that passed its checks. The files that it lists have not been read."""

    key: str
    digest: str  # of the manifest's bytes, so it pins every file
    files: dict[str, FileEntry]  # by path from the cache's root
    meta: dict[str, Any]
    actions: dict[str, Action] = field(default_factory=dict)  # so that other caches can reuse the objects

    @property
    def bytes(self) -> int:
        return sum(entry.size for entry in self.files.values())


def encode(key: str, files: dict[str, FileEntry], meta: dict[str, Any], actions: dict[str, Action]) -> bytes:
    return seal(
        {
            "key": key,
            "meta": meta,
            "files": {name: {"sha256": entry.sha256, "size": entry.size} for name, entry in files.items()},
            "actions": {action: {"object": name, "info": info} for action, (name, info) in actions.items()},
        }
    )


def decode(key: str, data: bytes) -> StoredBundle:
    """Check the bytes found under `key`, which may come from anyone. Raises Invalid."""
    if len(data) > limits.MANIFEST_BYTES:
        raise Invalid(f"is over the limit of {limits.describe(limits.MANIFEST_BYTES)}")
    fields = unseal(data)
    if fields.get("key") != key:
        raise Invalid("belongs to another key")
    for section in ("meta", "files", "actions"):
        if not isinstance(fields.get(section), dict):
            raise Invalid(f"has no `{section}` section")
    files = _decode_files(key, fields["files"])
    actions = {action: decode_action(record) for action, record in fields["actions"].items()}
    if not all(layout.is_hash(action) and name in files for action, (name, _) in actions.items()):
        raise Invalid("lists an action that made none of its files")
    return StoredBundle(key, hashlib.sha256(data).hexdigest(), files, fields["meta"], actions)


def decode_action(record: object) -> Action:
    match record:
        case {"object": str(name), "info": dict(info)} if layout.OBJECT.fullmatch(name):
            return name, info
    raise Invalid("holds a malformed action")


def check_depth(bundle: StoredBundle) -> None:
    """Refuse nesting that would overflow the stack of the code that reads `meta`. Too slow for every read."""
    level: list[Any] = [bundle.meta, *(info for _, info in bundle.actions.values())]
    for _ in range(limits.MANIFEST_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise Invalid(f"is nested deeper than the limit of {limits.MANIFEST_DEPTH} levels")


def _decode_files(key: str, listed: dict[str, Any]) -> dict[str, FileEntry]:
    if len(listed) > limits.BUNDLE_FILES:
        raise Invalid(f"lists more than the limit of {limits.BUNDLE_FILES:,} files")
    files = {name: _decode_file(key, name, record) for name, record in listed.items()}
    if sum(entry.size for entry in files.values()) > limits.BUNDLE_BYTES:
        raise Invalid(f"lists files that total over the limit of {limits.describe(limits.BUNDLE_BYTES)}")
    documents = {name for name in files if name.startswith(layout.BUNDLES)}
    folders = {str(folder) for name in documents for folder in PurePosixPath(name).parents}
    if folders & (documents | {layout.manifest_name(key)}):
        raise Invalid("uses one name for both a file and a folder")
    return files


def _decode_file(key: str, name: str, record: object) -> FileEntry:
    match record:
        case {"sha256": sha256, "size": size} if layout.is_hash(sha256) and type(size) is int and size >= 0:
            entry = FileEntry(sha256, size)
        case _:
            raise Invalid(f"gives no valid digest and size for {reprlib.repr(name)}")
    if found := layout.OBJECT.fullmatch(name):
        limit = limits.OBJECT_BYTES
        if found["sha256"] != entry.sha256:
            raise Invalid(f"gives {name} a digest that is not its name")
    elif (found := layout.DOCUMENT.fullmatch(name)) and found["key"] == key and not layout.manifest_key(name):
        limit = limits.DOCUMENT_BYTES
    else:
        raise Invalid(f"lists {name[:200]!r}, which is not a path that this bundle may hold")
    if entry.size > limit:
        raise Invalid(f"lists {name} at over the limit of {limits.describe(limit)}")
    return entry
