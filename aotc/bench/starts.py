"""Times how a decoder starts, each time in a new process: from a cold disk, and through `warmup()`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from aotc.bench import answers
from aotc.bench.timing import in_turns
from aotc.errors import Error
from aotc.platform import page_cache
from aotc.platform.parent import child_variables

PROMPT = (1, 2, 3)
_START_TORCH = (
    f"import sys, torch; torch.ones(1, device=sys.argv[1]).item(); print('{answers.MARK}{{}}', flush=True)"
)
_READERS, _READ_BYTES = 16, 32 << 20


class NotEvicted(Error):
    """A file stayed in memory, so no start from its disk can be timed."""


class WarmStart(NamedTuple):
    """Seconds from after torch's import, and those of the `warmup()` that follows the first token.

    `warmup_steps` counts the steps that it ran or captured.
    """

    load: float
    first_token: float
    warmup: float
    warmup_steps: int


class ColdStart(NamedTuple):
    """Seconds from the start of a process to its first token, and those of two tasks that it can overlap."""

    first_token: float
    torch_start: float
    reading: float

    @property
    def limit(self) -> float:
        return max(self.torch_start, self.reading)


def warm_start(options: Mapping[str, object], rounds: int) -> WarmStart:
    """The start with the shortest `warmup()`. `options` are those of `aotc.load`."""
    starts = [WarmStart(**_start(options, cold=False)[1]) for _ in range(rounds)]
    return min(starts, key=lambda each: each.warmup)


def cold_start(options: Mapping[str, object], checkpoint: Sequence[Path], rounds: int) -> ColdStart:
    """The least of each time, with the files of `checkpoint` on their disk only. Raises NotEvicted."""

    def first_token() -> float:
        _evict(checkpoint)
        return _start(options, cold=True)[0]

    measures = {
        "first_token": first_token,
        "torch_start": lambda: _run("-c", _START_TORCH, str(options["device"]))[0],
        # Last, so that the files are in memory again at the end.
        "reading": lambda: _seconds_to_read(checkpoint),
    }
    return ColdStart(**in_turns(measures, rounds, min))


def _evict(paths: Sequence[Path]) -> None:
    for path in paths:
        if not page_cache.evict(path):
            raise NotEvicted(
                f"{path} stays in memory, because its file system keeps it there or a process has it mapped",
                "put it on a local disk, and stop whatever else runs this model",
            )


def _seconds_to_read(paths: Sequence[Path]) -> float:
    parts = [(path, at) for path in paths for at in range(0, path.stat().st_size, _READ_BYTES)]

    def read(first: int) -> None:
        buffer = bytearray(_READ_BYTES if first < len(parts) else 0)
        for path, at in parts[first::_READERS]:
            with path.open("rb", buffering=0) as file:
                os.preadv(file.fileno(), [buffer], at)

    _evict(paths)
    started = time.perf_counter()
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(read, range(_READERS)))
    return time.perf_counter() - started


def _start(options: Mapping[str, object], cold: bool) -> tuple[float, dict[str, Any]]:
    return _run("-m", "aotc.bench.starter", json.dumps([options, PROMPT, cold]))


def _run(*arguments: str) -> tuple[float, dict[str, Any]]:
    """The seconds from the start of a Python process to its answer, and the answer."""
    started, variables = time.perf_counter(), os.environ | child_variables()
    command = [sys.executable, "-P", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        answer = answers.receive(process.stdout)
        seconds = time.perf_counter() - started
    if answer is None:
        raise Error("the process whose start was being timed stopped", "look at its output, above")
    if "error" in answer:
        raise Error(answer["error"], answer["hint"])
    return seconds, answer
