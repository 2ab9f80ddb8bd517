"""Keeps Python's cycle collector out of the way of work that makes many long-lived objects."""

import contextlib
import gc
from collections.abc import Iterator

SELDOM = (100_000, 20, 100)


@contextlib.contextmanager
def seldom_collecting() -> Iterator[None]:
    """With torch imported, one full pass takes a tenth of a second, and a trace sets off dozens."""
    before = gc.get_threshold()
    # It is off, or another thread has done this and will undo it.
    if not 0 < before[0] < SELDOM[0]:
        yield
        return
    gc.set_threshold(*SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*before)
