"""Ahead-of-time compiler and artifact cache for PyTorch models."""

import importlib
from typing import TYPE_CHECKING, Any

from aotc.errors import (
    BuildError,
    CacheMiss,
    CorruptArtifact,
    Error,
    FallbackWarning,
    InputMismatch,
    UsageError,
)
from aotc.version import __version__

if TYPE_CHECKING:
    from aotc.api import BuildResult, attach, build, detach, load, stats
    from aotc.api.compiling import compile
    from aotc.api.recording import record
    from aotc.api.verify.bundles import VerifyResult, verify
    from aotc.layers.attention.user_backend import register_attention
    from aotc.modules.marks import compilable, eager, register, unregister
    from aotc.runtime.io.chat.calls import ToolCall
    from aotc.runtime.io.completion import Completion
    from aotc.runtime.sampling.logprobs import Logprob

__all__ = [
    "BuildError",
    "BuildResult",
    "CacheMiss",
    "Completion",
    "CorruptArtifact",
    "Error",
    "FallbackWarning",
    "InputMismatch",
    "Logprob",
    "ToolCall",
    "UsageError",
    "VerifyResult",
    "__version__",
    "attach",
    "build",
    "compilable",
    "compile",
    "detach",
    "eager",
    "load",
    "record",
    "register",
    "register_attention",
    "stats",
    "unregister",
    "verify",
]

# Imported on first use, so that `import aotc` costs nothing.
_HOMES = {
    **dict.fromkeys(("BuildResult", "attach", "build", "detach", "load", "stats"), "aotc.api"),
    **dict.fromkeys(("VerifyResult", "verify"), "aotc.api.verify.bundles"),
    **dict.fromkeys(("compilable", "eager", "register", "unregister"), "aotc.modules.marks"),
    "compile": "aotc.api.compiling",
    "record": "aotc.api.recording",
    "register_attention": "aotc.layers.attention.user_backend",
    "Completion": "aotc.runtime.io.completion",
    "ToolCall": "aotc.runtime.io.chat.calls",
    "Logprob": "aotc.runtime.sampling.logprobs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aotc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
