"""Digests the Python files that a trace read, and notices when they change. Nothing is imported."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from aotc.platform.packages import source_file


def file_digest(path: Path) -> str:
    """The SHA-256 of a Python file, with line ends as Python reads them."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def source_digest(name: str) -> str | None:
    """The digest of a module's file."""
    path = source_file(name)
    return file_digest(path) if path else None


def model_sources(sources: Mapping[str, str]) -> dict[str, str]:
    """Those of a bundle's sources that came with the model, which are named by file and not by module."""
    return {name: digest for name, digest in sources.items() if "/" in name}


def digest_sources(names: Iterable[str]) -> dict[str, str]:
    """The digest of each of these modules that has a file."""
    return {name: digest for name in sorted(set(names)) if (digest := source_digest(name))}


def changed_sources(sources: Mapping[str, str]) -> dict[str, str | None]:
    """Today's digest of each module that is not as recorded: None where its file is not on this machine."""
    modules = sorted(sources.keys() - model_sources(sources))
    return {name: now for name in modules if (now := source_digest(name)) != sources[name]}
