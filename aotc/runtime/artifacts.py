"""Opens AOTInductor's shared objects. This is the runtime's one use of torch's private loader."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch

from aotc.bundle.errors import Error

Runner: TypeAlias = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def open_artifact(path: str | Path, device: torch.device) -> Runner:
    """The code in `path`, as a function of a list of tensors. It checks nothing about them."""
    try:
        # The public loader imports Dynamo.
        if device.type == "cpu":
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1)
        else:
            # The last argument drops the events that order calls, which a CUDA graph could not capture.
            with torch.cuda.device(device):
                runner = torch._C._aoti.AOTIModelContainerRunnerCuda(str(path), 1, str(device), "", True)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise Error(f"{path} cannot be loaded: {cause}", "run aotc doctor") from error
    lock = threading.Lock()

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with lock:
            return runner.run(tensors)

    return run


def open_library(path: str | Path, device: torch.device) -> ctypes.CDLL:
    """The C functions in `path`."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Error(f"{path} cannot be loaded: {error}", "run aotc doctor") from error


class HeldArtifact:
    """An artifact whose digest was checked, kept open so that it outlives `rm` and `prune`."""

    def __init__(self, path: Path, descriptor: int, device: torch.device) -> None:
        self._path, self._descriptor, self._device = path, descriptor, device
        self._close = weakref.finalize(self, os.close, descriptor)
        self._runner: Any = None
        self._lock = threading.Lock()

    def open(self, is_library: bool = False) -> Any:
        """Loads the code, if this is its first use: a `Runner`, or a library of C functions."""
        with self._lock:
            if self._runner is None:
                self._runner = self._load(open_library if is_library else open_artifact)
            return self._runner

    def _load(self, opener: Callable[[Any, torch.device], Any]) -> Any:
        try:
            if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                runner = opener(self._path, self._device)
                self._close()
                return runner
        except (FileNotFoundError, Error):
            if self._path.exists():
                raise
        # The dynamic loader remembers libraries by name, so this descriptor's number must never be reused.
        self._close.detach()
        return opener(f"/proc/self/fd/{self._descriptor}", self._device)
