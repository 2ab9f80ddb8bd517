"""Locks that a fork waits for, so that the child finds each one free and no work half done."""

import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from enum import IntEnum
from functools import cache, cached_property
from typing import Protocol, TypeVar

from aotc.compat.private_torch import extension_path

_OMP_PAUSE_SOFT = 1


T = TypeVar("T")


class Depth(IntEnum):
    """The order in which locks nest. A thread that holds one may take only deeper ones."""

    MODEL = 0  # an engine's step
    BINDING = 1  # an attached module's weights
    REPLAY = 2
    CAPTURE = 3
    OPENING = 4  # an artifact's first use
    INNERMOST = 5


class Lockable(Protocol):
    """A lock that its holder may take again, as a thread that forks within a call does."""

    def acquire(self) -> object: ...

    def release(self) -> None: ...


_LOCKS: "weakref.WeakKeyDictionary[Lockable, Depth]" = weakref.WeakKeyDictionary()


class FairLock:
    """Lets waiting threads in between one thread's steps. A plain lock goes back to its last holder."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: set[int] = set()
        self._pid = os.getpid()
        hold_across_forks(self, Depth.MODEL)

    def run(self, work: Callable[[], T]) -> T:
        """Calls `work` alone. Ctrl-C cannot leave the lock held, as it could in a context manager of ours."""
        me = threading.get_ident()
        if self._waiting:
            time.sleep(1e-4)
        try:
            self._waiting.add(me)
            with self._lock:
                self._waiting.discard(me)
                return work()
        finally:
            self._waiting.discard(me)

    def acquire(self) -> None:
        """Takes the lock for a fork, in its turn."""
        self.run(self._lock.acquire)

    def release(self) -> None:
        """Gives it back after the fork. The child has none of the threads that were waiting."""
        if os.getpid() != self._pid:
            self._pid = os.getpid()
            self._waiting.clear()
        self._lock.release()


def new_lock(depth: Depth = Depth.INNERMOST) -> "threading.RLock":
    """A lock for a loaded or attached model to hold."""
    lock = threading.RLock()
    hold_across_forks(lock, depth)
    return lock


def hold_across_forks(lock: Lockable, depth: Depth) -> None:
    """Has each fork take `lock` first, and release it in both processes."""
    _watch_forks()
    _LOCKS[lock] = depth


@cache
def _watch_forks() -> None:
    forking = threading.local()

    def take() -> None:
        held = vars(forking).setdefault("held", [])
        for depth in Depth:
            # Listed afresh, since work under one lock may have made deeper ones.
            for reference in _LOCKS.keyrefs():
                if (lock := reference()) is not None and _LOCKS[lock] is depth:
                    lock.acquire()
                    held.append(lock)
        end_openmp_threads()

    def release() -> None:
        for lock in reversed(vars(forking).pop("held", [])):
            lock.release()

    os.register_at_fork(before=take, after_in_parent=release, after_in_child=release)
    os.register_at_fork(after_in_child=_free_cached_properties)


def _free_cached_properties() -> None:
    """Python 3.11 computes a `cached_property` under a lock, which a thread of the parent may have held."""
    modules = [module for name, module in sys.modules.items() if name.startswith("aotc.")]
    values = (value for module in modules for value in vars(module).values())
    classes = {value for value in values if issubclass(type(value), type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, cached_property):
            vars(member)["lock"] = threading.RLock()


def end_openmp_threads() -> None:
    """Ends this thread's pool, for which a forked child would wait for ever. The next loop starts another."""
    # A torch that was built without OpenMP has no such function, and no such pool.
    if pause := getattr(ctypes.CDLL(extension_path()), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
