"""Brings parts of files into Linux's page cache, and evicts them. One thread cannot keep a disk busy."""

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
    """Whether a sample of the file's pages could be read with no wait."""
    with open(path, "rb", buffering=0) as file:
        return not any(_sampled_waits(file.fileno()))


def evict(path: Path) -> bool:
    """Leaves a file on its disk only, and says whether that worked for all of a sample of its pages."""
    with open(path, "rb", buffering=0) as file:
        # A page that is yet to be written would stay. Some read-only file systems refuse the call.
        with contextlib.suppress(OSError):
            os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # Or Linux would read the next sample along with each.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        is_gone = all(_sampled_waits(file.fileno()))
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return is_gone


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


def _sampled_waits(descriptor: int) -> Iterator[bool]:
    """Reads a few pages that are spread over a file, and says of each whether that took a wait.

    `mincore` finds every page of a file that the process may not write, and overlays refuse `RWF_NOWAIT`.
    """
    size, page = os.fstat(descriptor).st_size, resource.getpagesize()
    for number in sorted({size * (2 * sample + 1) // (2 * _SAMPLES * page) for sample in range(_SAMPLES)}):
        before = _waits()
        os.pread(descriptor, 1, number * page)
        yield _waits() > before


def _waits() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_inblock + usage.ru_nvcsw
