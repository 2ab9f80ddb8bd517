"""Digests aotc's own source, so that a bundle's key changes whenever the code that makes bundles does."""

import functools
import hashlib
import json
from pathlib import Path

from aotc.bundle.sources import file_digest

_PACKAGE = Path(__file__).parents[1]
# These only use bundles. Every other folder counts, so a new one cannot be forgotten.
_LEFT_OUT = ("bench", "cli", "runtime")
_SUFFIXES = (".py", ".cpp", ".h")


@functools.cache
def compiler_digest(package: Path = _PACKAGE) -> str:
    """A hash of the names and text of the files that shape a bundle, wherever they are installed."""
    digests = {}
    for path in package.rglob("[!.]*"):
        name = path.relative_to(package)
        if path.suffix in _SUFFIXES and name.parts[0] not in _LEFT_OUT:
            digests[name.as_posix()] = file_digest(path)
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]
