"""Digests aotc's source, so that a bundle's key changes whenever the code that makes bundles does."""

import functools
import hashlib
import json
from pathlib import Path

from aotc.cache.source_digests import file_digest
from aotc.platform.packages import package_version, torch_build
from aotc.platform.target import Target
from aotc.version import __version__

_PACKAGE = Path(__file__).parents[1]
# These only use bundles. Every other folder counts, so a new one cannot be forgotten.
_LEFT_OUT = ("bench", "cli", "runtime")
_SUFFIXES = (".py", ".cpp", ".h")


@functools.cache
def compiler_digest(package: Path = _PACKAGE, left_out: tuple[str, ...] = _LEFT_OUT) -> str:
    """A hash of the names and text of aotc's files outside the `left_out` folders, wherever they lie."""
    digests = {}
    for path in package.rglob("[!.]*"):
        name = path.relative_to(package)
        if path.suffix in _SUFFIXES and name.parts[0] not in left_out:
            digests[name.as_posix()] = file_digest(path)
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:16]


def build_versions(kind: str, target: Target) -> dict[str, str]:
    """The versions that go into the key of a bundle built here, for this kind of model."""
    versions = {
        "aotc": __version__,
        "aotc_source": compiler_digest(),
        "torch": torch_build().version,
        "cuda": torch_build().cuda,
    }
    if target.device == "cuda":
        versions["triton"] = package_version("triton")
    if kind == "transformers":
        versions["transformers"] = package_version("transformers")
    return {name: version for name, version in versions.items() if version is not None}
