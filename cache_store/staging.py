"""How writers and prune share a cache: locks, and a staging folder for each live writer.

A writer holds the lock in its staging folder for as long as it lives, and lists there the names that it
relies on. It adds to that list only under the cache's lock, which prune holds from start to end. So either
prune sees a name and spares it, or prune has finished before the writer looks for the file.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from cache_store import disk, layout
from cache_store.errors import StoreError, writing

ALIVE = "alive.lock"
HELD = "held"

_FOLDER = re.compile(r"aotc-[0-9a-f]{32}")
_ACTION_LOCK = re.compile(r"[0-9a-f]{64}\.lock")


@contextmanager
def lock(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Exclude other threads and processes. The kernel releases the lock of one that is killed.

    Not filelock: where flock fails, some releases wait forever, and others fall back to a marker file.
    """
    with writing(path.parent):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if acquired := _flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB), path):
            # Closing would not release it while a forked child has the descriptor too.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield acquired


def _flock(descriptor: int, operation: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StoreError(
            f"cannot lock {path}: {error.strerror}",
            "write to a cache on a file system where flock works, then copy it here",
        ) from error
    return True


def lock_cache(root: Path) -> AbstractContextManager[bool]:
    return lock(root / layout.LOCKS / "aotc.lock")


def action_lock_path(root: Path, action: str) -> Path:
    return root / layout.LOCKS / f"{action}.lock"


def action_locks(root: Path) -> list[Path]:
    folder = root / layout.LOCKS
    return [folder / name for name in disk.names_in(folder) if _ACTION_LOCK.fullmatch(name)]


def new_path(root: Path) -> Path:
    """An unused name in staging. What lies there without a live lock is swept away."""
    return root / layout.STAGING / f"aotc-{os.urandom(16).hex()}"


def survey(root: Path) -> tuple[list[Path], list[Path]]:
    """The staging folders of live writers, and those that dead ones left."""
    live: list[Path] = []
    dead: list[Path] = []
    for name in disk.names_in(root / layout.STAGING):
        if _FOLDER.fullmatch(name):
            folder = root / layout.STAGING / name
            (live if _is_alive(folder) else dead).append(folder)
    return live, dead


def held_names(folder: Path) -> set[str]:
    try:
        return set((folder / HELD).read_text().split())
    except FileNotFoundError:
        return set()


def _is_alive(folder: Path) -> bool:
    # Only read, since the folder may be another user's.
    try:
        with open(folder / ALIVE, "rb") as file:
            return not _flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB, folder / ALIVE)
    except PermissionError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        return False
