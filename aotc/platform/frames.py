"""Keeps CPython from mapping and unmapping memory for the frames of deep calls.

It holds frames in chunks of 16 KiB, and frees a chunk as soon as it is empty. A loop that calls across the
end of one pays for two system calls and a page fault each time, which is a tenth of a trace.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")
_SLOTS = 1 << 17  # A frame this large gets a chunk of twice its size, and later frames use the other half.


def with_room_for_frames(work: Callable[[], Result]) -> Result:
    """Does `work` with its frames in one chunk."""

    def call() -> Result:
        return work()

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return call()
