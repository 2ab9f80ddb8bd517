"""Gives native code to the dynamic loader from memory, and never from the file that it was read from.

A library that is mapped from a file changes when that file is written, as by `cp`, and the process crashes.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
from collections.abc import Iterator

from aotc.errors import Error

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_ALLOW = "mount /proc, and let the process create and map executable memory files, or build with -O0"


@contextlib.contextmanager
def in_memory(code: bytes) -> Iterator[str]:
    """A path that `dlopen` can take for `code`, until the block ends. What it loaded stays loaded."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(_memory_file(), "wb"))
            file.write(code)
            file.flush()
            path = _path(file.fileno(), code)
            # The loader's own words for a refusal are "failed to map segment from shared object".
            with open(path, "rb") as again:
                mmap.mmap(again.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
        except OSError as error:
            raise Error(f"this process cannot run code from memory: {error.strerror}", _ALLOW) from error
        yield path


def _memory_file() -> int:
    # Pythons that were built against an old glibc, such as conda's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"aotc", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _path(descriptor: int, code: bytes) -> str:
    """The descriptor's path, in a spelling that no other code gets.

    The loader answers a path that it has seen with the library that it loaded then, and descriptors' numbers
    are reused. So 64 bits of the code's hash are written into the path, as `./` and `/`, which lead nowhere.
    """
    bits = f"{int.from_bytes(hashlib.sha256(code).digest()[:8]):064b}"
    return f"/proc/self/fd/{bits.replace('1', './').replace('0', '/')}{descriptor}"
