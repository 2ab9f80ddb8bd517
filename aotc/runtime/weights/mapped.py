"""Notices that a file has been written to while weights are mapped from it.

Such weights change with their file, and to read one that was cut off ends the process. Copying them at load
would avoid that, at the cost of a slow start and of memory that processes could not share.
"""

import bisect
import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from aotc.errors import Error
from aotc.ir.plan import Program
from aotc.runtime.execute.executor import Executor, Setting
from aotc.runtime.execute.replay import Replayer


class MappedWeights:
    """The files that `weights` are mapped from, as they are now."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self._files = {path: found for path in _files_of(weights) if (found := _stat(path))}

    def check(self) -> None:
        """Raises if one has been written to. A file that was removed or replaced stays as it was mapped.

        Only a digest of the whole file, made at load, could tell a `touch` from a write of the same size.
        """
        for path, then in self._files.items():
            now = _stat(path)
            if now is None or not os.path.samestat(now, then):
                continue
            if (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns):
                continue
            if path in _files_of(self._weights):
                raise Error(
                    f"{path} was written to, or touched, while this model ran on it, "
                    "so its weights may have changed",
                    "load the model again; to replace a served file, write a new one and mv it over the old",
                )
            # The weights have been copied since, to huge pages.
            self._files = {other: found for other, found in self._files.items() if other != path}


class MappedExecutor(Executor):
    """An executor that gives no result from weights whose file has changed, before a call or during it."""

    def __init__(
        self,
        program: Program,
        weights: dict[str, torch.Tensor],
        ops: Mapping[str, Callable[..., object]],
        setting: Setting,
        replayer: Replayer | None = None,
    ) -> None:
        super().__init__(program, weights, ops, setting, replayer)
        self.mapped = MappedWeights(self.weights)

    def call(self, arguments: Mapping[str, object], texts: Mapping[str, str] | None = None) -> Any:
        self.mapped.check()
        result = super().call(arguments, texts)
        self.mapped.check()
        return result


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _files_of(weights: Mapping[str, torch.Tensor]) -> set[str]:
    """The files that hold any of these tensors, as Linux lists them."""
    addresses, files = sorted(tensor.data_ptr() for tensor in weights.values()), set()
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, *_, path = os.fsdecode(line).split(maxsplit=5)
            start, stop = (int(bound, 16) for bound in span.split("-"))
            if path.startswith("/") and bisect.bisect_left(addresses, start) < bisect.bisect_left(
                addresses, stop
            ):
                files.add(path)
    return files
