"""Adding to a cache. Every file is staged, synced and renamed, and never written to again."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from cache_store import disk, layout, limits, manifest, staging
from cache_store.errors import Invalid, StoreError, writing
from cache_store.manifest import Action, FileEntry, StoredBundle
from cache_store.sealed import seal
from cache_store.store import Store, require_hash


@contextmanager
def open_writer(store: Store) -> Iterator["Writer"]:
    """Create the cache if need be, and write to it."""
    root = store.root
    folder = staging.new_path(root)
    with ExitStack() as stack:
        stack.callback(disk.discard, folder)
        with writing(root):
            disk.make_folder(root / layout.LOCKS)
            with staging.lock_cache(root):
                for abandoned in staging.survey(root)[1]:
                    disk.discard(abandoned)
                writer = Writer(store, folder)
                writer.scratch.mkdir(parents=True)
                stack.enter_context(staging.lock(folder / staging.ALIVE))
                if not store.is_tagged():
                    writer.write_file(_tag_name(root), layout.TAG_TEXT)
        yield writer


def _tag_name(root: Path) -> str:
    """A tag hides its whole folder from backups, so it stays out of one that holds other things."""
    ours = set(os.listdir(root)) <= (layout.TOP_LEVEL | {"lost+found"}) - {layout.TAG, layout.INDEX}
    return layout.TAG if ours else f"{layout.BUNDLES}/{layout.TAG}"


class Writer:
    """One process's additions to a cache, from any of its threads. Prune spares what it adds or finds."""

    def __init__(self, store: Store, folder: Path) -> None:
        self.store = store
        self.scratch = folder / "scratch"
        self._root = store.root
        self._folder = folder
        self._held: set[str] = set()
        self._actions: dict[str, Action] = {}

    def add_object(self, data: bytes | Path, suffix: str) -> str:
        """Store a copy of `data` under its digest, replacing a damaged one. Returns its name."""
        try:
            return self._add_object(data, suffix)
        except Invalid as problem:
            raise StoreError(f"cannot store {data!s}, which {problem}") from None

    def _add_object(self, data: bytes | Path, suffix: str) -> str:
        entry = disk.measure(_content(data))
        name = layout.object_name(entry.sha256, suffix)
        if not layout.OBJECT.fullmatch(name):
            raise StoreError(f"{suffix!r} is not a valid suffix for an object", "use one such as `.so`")
        if entry.size > limits.OBJECT_BYTES:
            limit = limits.describe(limits.OBJECT_BYTES)
            raise StoreError(f"an object of {entry.size} bytes is over the limit of {limit}")
        if self.find_object(name) is None:
            self.place(self.stage(disk.checked(_content(data), entry)), name)
        return name

    def find_object(self, name: str) -> FileEntry | None:
        """An object's digest and size, if it is here and whole."""
        match = layout.OBJECT.fullmatch(name)
        if not match:
            raise StoreError(f"{name!r} is not the name of an object")
        self.hold(name)
        try:
            with disk.open_regular(self._root / name) as file:
                entry = FileEntry(match["sha256"], os.fstat(file.fileno()).st_size)
                if entry.size > limits.OBJECT_BYTES:
                    return None
                disk.check_file(file, entry)
        except Invalid:
            return None
        return entry

    def find_action(self, action: str) -> Action | None:
        """The object that an action made and its info, only if that object is whole."""
        found = self.store.read_action(action)
        if found is None or self.find_object(found[0]) is None:
            return None
        self._actions[action] = found
        return found

    def record_action(self, action: str, object: str, info: dict[str, Any]) -> None:
        require_hash(action, "action")
        self.write_file(layout.action_name(action), seal({"action": action, "object": object, "info": info}))
        self._actions[action] = (object, info)

    def lock_action(self, action: str, blocking: bool = True) -> AbstractContextManager[bool]:
        """Be the only one to perform an action. Yields False if it is taken and `blocking` is off."""
        require_hash(action, "action")
        return staging.lock(staging.action_lock_path(self._root, action), blocking)

    def publish(
        self, key: str, meta: dict[str, Any], documents: dict[str, bytes], objects: Iterable[str]
    ) -> StoredBundle:
        """Show a bundle in one step. A whole one that is already there wins; a damaged one is replaced."""
        require_hash(key, "key")
        named = {f"{layout.bundle_folder(key)}/{path}": data for path, data in documents.items()}
        files = {name: disk.measure([data]) for name, data in named.items()}
        for name in set(objects):
            entry = self.find_object(name)
            if entry is None:
                raise StoreError(f"{self._root / name} is missing or damaged", "run the build again")
            files[name] = entry
        actions = {action: made for action, made in self._actions.copy().items() if made[0] in files}
        data = manifest.encode(key, files, meta, actions)
        try:
            manifest.check_depth(manifest.decode(key, data))
        except Invalid as problem:
            raise StoreError(f"the manifest of bundle {key[:12]} {problem}") from None
        return self.install(key, data, {name: self.stage([content]) for name, content in named.items()})

    def install(self, key: str, data: bytes, documents: Mapping[str, Path]) -> StoredBundle:
        """Publish a checked manifest and its staged documents. Its objects are already in place."""
        name = layout.bundle_folder(key)
        self.hold(name)
        folder = self._new_path()
        with writing(self._root):
            for document, staged in {**documents, layout.manifest_name(key): self.stage([data])}.items():
                disk.move_into_place(staged, folder / Path(document).relative_to(name))
            with staging.lock_cache(self._root):
                if self.store.verify(key):
                    with suppress(FileNotFoundError):
                        os.replace(self._root / name, self._new_path())
                    disk.move_into_place(folder, self._root / name)
                return self.store.read(key)

    def hold(self, name: str) -> None:
        """Keep prune away from an object or a bundle's folder, whether or not it exists yet."""
        if name not in self._held:
            with writing(self._root), staging.lock_cache(self._root):
                with open(self._folder / staging.HELD, "a") as file:
                    file.write(f"\n{name}\n")
                self._held.add(name)

    def stage(self, content: Iterable[bytes]) -> Path:
        """Write and sync a file that no reader can see."""
        path = self._new_path()
        with writing(self._root):
            disk.write_new(path, content)
        return path

    def place(self, staged: Path, name: str) -> None:
        """Show a staged file under `name`, in place of whatever is there."""
        path = self._root / name
        with writing(self._root):
            if path.is_dir() and layout.OBJECT.fullmatch(name):
                disk.discard(path)
            disk.move_into_place(staged, path)

    def write_file(self, name: str, data: bytes) -> None:
        self.place(self.stage([data]), name)

    def _new_path(self) -> Path:
        return self._folder / os.urandom(8).hex()


def _content(data: bytes | Path) -> Iterable[bytes]:
    return disk.read_chunks(data) if isinstance(data, Path) else [data]
