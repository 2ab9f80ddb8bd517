"""Brings parts of files into Linux's page cache from several threads, since one cannot keep a disk busy."""

import contextlib
import os
import resource
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_THREADS = 16
# A thread needs the GIL between two reads, and the import of torch holds it for long.
_READ_BYTES = 32 << 20
_SAMPLES = 16


class Extent(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    path: Path
    start: int
    stop: int


def is_cached(path: Path) -> bool:
    """Whether a sample of the file's pages could be read with no wait.

    `mincore` would say yes for any file that the process may not write, and overlays refuse `RWF_NOWAIT`.
    """
    with open(path, "rb", buffering=0) as file:
        size, before = os.fstat(file.fileno()).st_size, _waits()
        for sample in range(_SAMPLES):
            os.pread(file.fileno(), 1, size * (2 * sample + 1) // (2 * _SAMPLES))
            if _waits() > before:
                return False
    return True


@contextlib.contextmanager
def reading(extents: Iterable[Extent]) -> Iterator[None]:
    """Reads `extents`, roughly in order, until the block ends. No thread outlives it, and none raises."""
    waiting = deque(
        Extent(path, at, min(at + _READ_BYTES, stop))
        for path, start, stop in _joined(extents)
        for at in range(start, stop, _READ_BYTES)
    )
    threads = [
        threading.Thread(target=_read_all, args=(waiting,), name="aotc-read-ahead", daemon=True)
        for _ in range(min(_THREADS, len(waiting)))
    ]
    try:
        # There may be a limit on threads, and Python may refuse a new one once the main one has ended.
        with contextlib.suppress(RuntimeError):
            for thread in threads:
                thread.start()
        yield
    finally:
        waiting.clear()
        for thread in threads:
            if thread.is_alive():
                thread.join()


def _joined(extents: Iterable[Extent]) -> Iterator[Extent]:
    """Makes one of neighbours that would be read at about the same time, such as a layer's many experts."""
    turns: dict[int, list[Extent]] = defaultdict(list)
    total = 0
    for extent in extents:
        turns[total // (_THREADS * _READ_BYTES)].append(extent)
        total += extent.stop - extent.start
    for run, *rest in map(sorted, turns.values()):
        for extent in rest:
            if extent.path == run.path and extent.start <= run.stop:
                run = run._replace(stop=max(run.stop, extent.stop))
            else:
                yield run
                run = extent
        yield run


def _read_all(waiting: deque[Extent]) -> None:
    # Whoever needs these bytes reports what is wrong with their file.
    with contextlib.suppress(IndexError, OSError), open(os.devnull, "wb", buffering=0) as nowhere:
        while True:
            path, at, stop = waiting.popleft()
            # Opened afresh, as Linux reads ahead for each open file. `sendfile` copies nothing.
            with open(path, "rb", buffering=0) as file:
                while at < stop and (sent := os.sendfile(nowhere.fileno(), file.fileno(), at, stop - at)):
                    at += sent


def _waits() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw
