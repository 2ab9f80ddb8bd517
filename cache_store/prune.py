"""Removing bundles and what only they needed, beside running builds and servers."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from re import Pattern

from cache_store import disk, layout, limits, manifest, staging
from cache_store.errors import Invalid, Missing, StoreError, writing
from cache_store.store import Store


@dataclass(frozen=True)
class Freed:
    keys: tuple[str, ...]
    objects: int
    bytes: int
    kept_bundles: int
    kept_bytes: int


@dataclass(frozen=True)
class _Bundle:
    key: str
    bytes: int  # of its own folder
    last_used: float
    objects: frozenset[str]


@dataclass(frozen=True)
class _Inventory:
    bundles: list[_Bundle]  # least recently used first
    objects: dict[str, int]  # bytes, with the action records that lead to each
    actions: dict[str, str | None]  # the object of each record; None if the record is damaged
    held: set[str]  # by live writers
    busy: bool
    abandoned: list[Path]


def remove(store: Store, prefixes: Iterable[str]) -> Freed:
    """Remove these bundles, and the objects that no other bundle and no running build needs."""
    with _inventory(store, lock=True) as found:
        keys = {store.resolve(prefix) for prefix in prefixes}
        doomed = [bundle for bundle in found.bundles if bundle.key in keys]
        objects = _unneeded(found, doomed) & {name for bundle in doomed for name in bundle.objects}
        actions = [name for name, made in found.actions.items() if made in objects]
        _delete(store.root, doomed, [*actions, *sorted(objects)])
        return _account(found, doomed, objects, litter_bytes=0)


def prune(
    store: Store, *, older_than: float | None = None, max_size: int | None = None, dry_run: bool = False
) -> Freed:
    """Remove what no bundle needs, bundles unused for `older_than` seconds, then down to `max_size`."""
    root = store.root
    with _inventory(store, lock=not dry_run) as found:
        doomed = _choose(found, older_than, max_size)
        objects = _unneeded(found, doomed)
        stale = [name for name, made in found.actions.items() if made not in found.objects]
        litter = [*found.abandoned, *(root / name for name in stale)]
        freed = _account(found, doomed, objects, litter_bytes=sum(map(_size, litter)))
        if not dry_run:
            for path in litter:
                disk.discard(path)
            actions = [name for name, made in found.actions.items() if made in objects]
            _delete(root, doomed, [*actions, *sorted(objects)])
            if not found.busy:
                _tidy(root)
        return freed


def _choose(found: _Inventory, older_than: float | None, max_size: int | None) -> list[_Bundle]:
    users = Counter(name for bundle in found.bundles for name in bundle.objects)
    users.update(found.held)
    total = sum(bundle.bytes for bundle in found.bundles) + sum(found.objects.get(name, 0) for name in users)
    now, doomed = time.time(), []
    for bundle in found.bundles:
        too_old = older_than is not None and now - bundle.last_used >= older_than
        too_big = max_size is not None and total > max_size
        if (too_old or too_big) and layout.bundle_folder(bundle.key) not in found.held:
            doomed.append(bundle)
            users.subtract(bundle.objects)
            total -= bundle.bytes + sum(found.objects[name] for name in bundle.objects if not users[name])
    return doomed


def _unneeded(found: _Inventory, doomed: list[_Bundle]) -> set[str]:
    keys = {bundle.key for bundle in doomed}
    needed = {name for bundle in found.bundles if bundle.key not in keys for name in bundle.objects}
    return found.objects.keys() - needed - found.held


def _account(found: _Inventory, doomed: list[_Bundle], objects: set[str], litter_bytes: int) -> Freed:
    total = sum(bundle.bytes for bundle in found.bundles) + sum(found.objects.values())
    size = sum(bundle.bytes for bundle in doomed) + sum(found.objects[name] for name in objects)
    keys = tuple(bundle.key for bundle in doomed)
    return Freed(keys, len(objects), size + litter_bytes, len(found.bundles) - len(keys), total - size)


def _delete(root: Path, bundles: list[_Bundle], files: list[str]) -> None:
    """Each bundle vanishes in one rename, and is gone for good before anything that it needed."""
    for bundle in bundles:
        hidden = staging.new_path(root)
        disk.make_folder(hidden.parent)
        os.replace(root / layout.bundle_folder(bundle.key), hidden)
        disk.sync_folder(root / layout.BUNDLES)
        disk.discard(hidden)
    for name in files:
        (root / name).unlink(missing_ok=True)


def _tidy(root: Path) -> None:
    """Remove lock files and empty folders, which is safe only while there is no writer."""
    for path in staging.action_locks(root):
        disk.discard(path)
    for top in (layout.OBJECTS, layout.ACTIONS):
        for prefix in _prefixes(root / top):
            with suppress(OSError):
                (root / top / prefix).rmdir()


@contextmanager
def _inventory(store: Store, lock: bool) -> Iterator[_Inventory]:
    if not store.is_cache():
        raise StoreError(
            f"{store.root} is not an aotc cache, so nothing was deleted",
            "name the cache with --cache-dir; `aotc cache dir` prints the one in use",
        )
    with writing(store.root):
        if lock:
            disk.make_folder(store.root / layout.LOCKS)
            with staging.lock_cache(store.root):
                yield _take_inventory(store)
        else:
            yield _take_inventory(store)


def _take_inventory(store: Store) -> _Inventory:
    root = store.root
    live, abandoned = staging.survey(root)
    held = {name for folder in live for name in staging.held_names(folder)}
    # Records are read before objects: a running build adds the object first, so its record never looks stale.
    actions = {name: _made_by(store, name) for name in _files(root, layout.ACTIONS, layout.ACTION)}
    objects = {name: _size(root / name) for name in _files(root, layout.OBJECTS, layout.OBJECT)}
    for name, made in actions.items():
        if made in objects:
            objects[made] += _size(root / name)
    keys, names = store.keys(), frozenset(objects)
    bundles = [_examine(root, key, names) for key in keys]
    bundles.sort(key=lambda bundle: bundle.last_used)
    return _Inventory(bundles, objects, actions, held, bool(live), abandoned)


def _made_by(store: Store, name: str) -> str | None:
    action = store.read_action(Path(name).name)
    return action[0] if action else None


def _examine(root: Path, key: str, objects: frozenset[str]) -> _Bundle:
    files = dict(_walk(root / layout.bundle_folder(key)))
    # Every lookup reads every manifest, so only the other files' access times show a use.
    times = [stat.st_atime for path, stat in files.items() if path.name != layout.MANIFEST]
    times += [stat.st_mtime for stat in files.values()]
    size = sum(stat.st_size for stat in files.values())
    return _Bundle(key, size, max(times, default=0.0), _needs(root, key, objects))


def _needs(root: Path, key: str, objects: frozenset[str]) -> frozenset[str]:
    """The objects that a bundle may need. One that we cannot read may serve another user or version."""
    try:
        data = disk.read_small(root / layout.manifest_name(key), limits.MANIFEST_BYTES)
    except Missing:
        return frozenset()
    except Invalid:
        return objects
    try:
        return objects.intersection(manifest.decode(key, data).files)
    except Invalid:
        return objects.intersection(match[0] for match in layout.OBJECT.finditer(data.decode("latin-1")))


def _prefixes(folder: Path) -> list[str]:
    return [name for name in disk.names_in(folder) if layout.PREFIX.fullmatch(name)]


def _files(root: Path, top: str, pattern: Pattern[str]) -> Iterator[str]:
    for prefix in _prefixes(root / top):
        for leaf in disk.names_in(root / top / prefix):
            name = f"{top}/{prefix}/{leaf}"
            if pattern.fullmatch(name) and not (root / name).is_dir():
                yield name


def _walk(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    with suppress(FileNotFoundError, PermissionError):
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                yield from _walk(child)
        else:
            yield path, path.lstat()


def _size(path: Path) -> int:
    return sum(stat.st_size for _, stat in _walk(path))
