"""Puts any exception in the form of an aotc error: one sentence, and a hint."""

import errno
import os

from aotc.errors import Error
from cache_store import StoreError

_OS_HINTS = {
    errno.ENOSPC: "free some space on that disk, then run the command again",
    errno.EDQUOT: "free some of this user's disk quota, then run the command again",
    errno.EROFS: "choose a writable place, as with --cache-dir",
    errno.EACCES: "check its permissions, or choose another place, as with --cache-dir",
}


def as_error(error: BaseException) -> Error:
    """`error` if it is aotc's, or else an `Error` that describes it."""
    if isinstance(error, Error):
        return error
    if isinstance(error, StoreError):
        return Error(error.message, error.hint)
    if isinstance(error, KeyboardInterrupt):
        return Error("interrupted", "run the command again to go on; finished work is kept")
    trace = "run the command again with -v for the traceback"
    if isinstance(error, OSError) and error.errno and error.strerror:
        has_path = isinstance(error.filename, str | bytes | os.PathLike)
        where = f": {os.fsdecode(error.filename)}" if has_path else ""
        return Error(f"{error.strerror}{where}", _OS_HINTS.get(error.errno, trace))
    return Error(f"{type(error).__name__}: {error}", trace)
