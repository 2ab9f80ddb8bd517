"""The errors that the store raises on purpose."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class StoreError(Exception):
    """A failure with a known cause: one sentence, and a hint that says what to do next."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class Damaged(StoreError):
    """A file of a bundle is missing, or is not what its manifest says."""

    def __init__(self, key: str, path: Path, problem: str, hint: str) -> None:
        super().__init__(f"{path} {problem}", hint)
        self.key = key
        self.path = path


class NewerFormat(Damaged):
    """A manifest that only a later release can read."""


class Invalid(Exception):
    """What is wrong with some bytes, as the end of a sentence. The caller knows whose they are."""


class Missing(Invalid):
    """There are no bytes."""

    def __init__(self) -> None:
        super().__init__("is missing")


class TooNew(Invalid):
    """The bytes are in a later format."""


UPGRADE = "upgrade aotc, or build the bundle again with this version"


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn the operating system's refusal to change `place` into a StoreError."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            hint = "free some space on that disk, and run it again"
        else:
            hint = "choose a folder that this user can write to"
        raise StoreError(f"cannot write to {place}: {error.strerror or error}", hint) from error
