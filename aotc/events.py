"""What a build is told beside its recipe, and what it reports while it runs and when it ends."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from aotc.cache.manifest import Manifest


class Progress(Protocol):
    """Receives news of a long job. Its methods may be called from any thread."""

    def stage(self, text: str) -> None:
        """A new stage has begun."""

    def advance(self, done: int, total: int, text: str) -> None:
        """`done` of this stage's `total` items are finished, the last of them `text`."""

    def warn(self, text: str) -> None:
        """Something that the user should know."""


class _Silent:
    def stage(self, text: str) -> None:
        pass

    def advance(self, done: int, total: int, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


SILENT: Progress = _Silent()


@dataclass(frozen=True)
class BuildSettings:
    """How to go about a build. Nothing here changes the bundle."""

    jobs: int = 1
    dump: Path | None = None
    dry_run: bool = False
    progress: Progress = SILENT


@dataclass(frozen=True)
class Outcome:
    """What one build did. A dry run has no manifest, and `compiled` is what it would compile."""

    manifest: Manifest | None
    pieces: int
    distinct: int
    compiled: int
    reused: int
    notes: tuple[str, ...] = ()
