"""Ahead-of-time compiler and artifact cache for PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from aotc.bundle.errors import BuildError, CacheMiss, CorruptArtifact, Error, InputMismatch, UsageError
from aotc.bundle.version import __version__

if TYPE_CHECKING:
    from aotc.api import BuildResult, build, load
    from aotc.runtime.decoder.attention import register_attention

__all__ = [
    "BuildError",
    "BuildResult",
    "CacheMiss",
    "CorruptArtifact",
    "Error",
    "InputMismatch",
    "UsageError",
    "__version__",
    "build",
    "load",
    "register_attention",
]

# Imported on first use, so that `import aotc` costs nothing.
_HOMES = {
    "BuildResult": "aotc.api",
    "build": "aotc.api",
    "load": "aotc.api",
    "register_attention": "aotc.runtime.decoder.attention",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aotc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
