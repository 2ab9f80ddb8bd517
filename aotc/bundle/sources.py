"""Digests the Python files that a trace read, and notices when they change. Nothing is imported."""

import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path


def source_file(name: str) -> Path | None:
    """The file that `import name` would run, if there is one."""
    loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    spec = None if loaded else _find_spec(name)
    origin = loaded or (spec.origin if spec and spec.has_location else None)
    return Path(origin) if origin and Path(origin).is_file() else None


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


def _find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    parent, _, child = name.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
    # importlib.util.find_spec would import the parents, and so would PathFinder for a namespace package.
    package = _find_spec(parent)
    for folder in (package.submodule_search_locations if package else None) or ():
        finder = importlib.machinery.FileFinder(str(folder), (importlib.machinery.SourceFileLoader, [".py"]))
        if spec := finder.find_spec(child):
            return spec
    return None
