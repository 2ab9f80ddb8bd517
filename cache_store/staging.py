"""How writers and prune share a cache: locks, and a staging folder for each live writer.

A writer holds the lock in its staging folder for as long as it lives, and lists there the names that it
relies on. It adds to that list only under the cache's lock, which prune holds from start to end. So either
prune sees a name and spares it, or prune has finished before the writer looks for the file.
"""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cache_store import disk, layout
from cache_store.errors import StoreError, writing

if TYPE_CHECKING:
    import filelock

ALIVE = "alive.lock"
HELD = "held"

_FOLDER = re.compile(r"aotc-[0-9a-f]{32}")
_ACTION_LOCK = re.compile(r"[0-9a-f]{64}\.lock")
_POLL_SECONDS = 0.02


@contextmanager
def lock(path: Path, blocking: bool = True) -> Iterator[bool]:
    """Exclude other threads and processes. The kernel releases the lock of one that is killed."""
    import filelock

    with writing(path.parent):
        # Old releases of filelock ignore the umask, which would shut a group out of its own cache.
        with open(path, "ab") as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
        file_lock = filelock.FileLock(path, mode=mode, thread_local=False)
        # filelock's own endless wait takes a lock that another thread will release for a deadlock.
        while not (acquired := _acquire(file_lock, 60 if blocking else 0)) and blocking:
            pass
    try:
        yield acquired
    finally:
        if acquired:
            file_lock.release()


def _acquire(file_lock: "filelock.BaseFileLock", seconds: float) -> bool:
    try:
        file_lock.acquire(timeout=seconds, poll_interval=_POLL_SECONDS)
    except TimeoutError:
        return False
    return True


def lock_cache(root: Path) -> AbstractContextManager[bool]:
    path = root / layout.LOCKS / "aotc.lock"
    _require_flock(path)
    return lock(path)


def _require_flock(path: Path) -> None:
    """Where flock fails, some releases of filelock wait forever, and others make do with a marker file."""
    with writing(path.parent), open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            pass
        except OSError as error:
            raise StoreError(
                f"cannot lock {path}: {error.strerror}",
                "write to a cache on a file system where flock works, then copy it here",
            ) from error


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
    # Probed by hand, because filelock would create the file, and cannot open another user's.
    try:
        with open(folder / ALIVE, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    return False
