"""Reads the versions of torch and the other packages that shape a bundle, without importing them."""

import functools
import importlib.machinery
import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from aotc.errors import Error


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


def source_file(name: str) -> Path | None:
    """The file that `import name` would run, if there is one."""
    loaded = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    spec = None if loaded else _find_spec(name)
    origin = loaded or (spec.origin if spec and spec.has_location else None)
    return Path(origin) if origin and Path(origin).is_file() else None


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
