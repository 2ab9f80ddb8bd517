"""Reads the versions of torch and the other packages that shape a bundle, without importing them."""

import functools
import re
from dataclasses import dataclass

from aotc.bundle.compiler_source import compiler_digest
from aotc.bundle.errors import Error
from aotc.bundle.sources import source_file
from aotc.bundle.target import Target
from aotc.bundle.version import __version__


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch: its full version, such as `2.11.0+cu130`, and the CUDA that it was built with."""

    version: str
    cuda: str | None


@functools.cache
def torch_build() -> TorchBuild:
    """The torch that `import torch` would load."""
    version = _constant("torch.version", "__version__")
    if version is None:
        raise Error("torch is not installed", "pip install torch")
    return TorchBuild(version, _constant("torch.version", "cuda"))


@functools.cache
def package_version(name: str) -> str | None:
    """The version of triton or transformers, if it is installed."""
    return _constant(name, "__version__")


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


def numbers(version: str) -> tuple[int, ...]:
    """The leading numbers of a version, for comparing: `2.11.0+cu130` gives `(2, 11, 0)`."""
    leading = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def _constant(module: str, name: str) -> str | None:
    # Package metadata would not do: PyPI's torch leaves its CUDA build out of it.
    path = source_file(module)
    if path is None:
        return None
    assignment = re.search(rf"""^{name}(?::[^=\n]+)? *= *['"]([^'"]+)""", path.read_text("utf-8"), re.M)
    return assignment[1] if assignment else None
