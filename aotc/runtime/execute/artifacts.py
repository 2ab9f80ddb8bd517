"""Opens AOTInductor's shared objects."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

import torch

from aotc.compat.private_torch import load_aoti
from aotc.errors import Error
from aotc.platform.executable import in_memory
from aotc.runtime.locks import Depth, new_lock

ArtifactCall: TypeAlias = Callable[[list[torch.Tensor]], list[torch.Tensor]]
_Opened = TypeVar("_Opened")
_REBUILD = "install the library that is named, or build the bundle again on a system like this one"


def open_artifact(path: str | Path, device: torch.device) -> ArtifactCall:
    """The code in `path`, as a function of a list of tensors. It checks nothing about them."""
    try:
        function = load_aoti(str(path), device)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise Error(f"{path} cannot be loaded: {cause}", _REBUILD) from error
    lock = new_lock()

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # OpenMP counts threads for each calling thread, and gets torch's count only when torch is asked.
        torch.get_num_threads()
        with lock:
            return function(tensors)

    return run


def open_library(path: str | Path, device: torch.device) -> ctypes.CDLL:
    """The C functions in `path`."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"{path} cannot be loaded: {error}", _REBUILD) from error


class HeldArtifact:
    """The bytes of an artifact whose digest was checked. They are what runs, whatever becomes of `path`."""

    def __init__(self, path: Path, code: bytes, device: torch.device) -> None:
        self._path, self._code, self._device = path, code, device
        self._function: ArtifactCall | None = None
        self._library: ctypes.CDLL | None = None
        self._lock = new_lock(Depth.OPENING)

    def function(self) -> ArtifactCall:
        """The code as a function of tensors. It is loaded on its first use."""
        with self._lock:
            if self._function is None:
                self._function = self._load(open_artifact)
            return self._function

    def library(self) -> ctypes.CDLL:
        """The code as a library of C functions. It is loaded on its first use."""
        with self._lock:
            if self._library is None:
                self._library = self._load(open_library)
            return self._library

    def _load(self, opener: Callable[[str, torch.device], _Opened]) -> _Opened:
        with in_memory(self._code) as path:
            try:
                opened = opener(path, self._device)
            except Error as error:
                raise Error(error.message.replace(path, str(self._path)), error.hint) from error
        self._code = b""
        return opened
