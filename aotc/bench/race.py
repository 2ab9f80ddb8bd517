"""Runs a decoder's bundle and its peers, each in a separate process, and times them through `generate`."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from aotc.bench import answers
from aotc.bench.timing import in_turns
from aotc.cache.manifest import Manifest
from aotc.cache.remote_sources import has_remote_code
from aotc.errors import Error
from aotc.platform.parent import child_variables
from cache_store import Store

PEERS = ("eager", "compile", "max-autotune")


class Job(TypedDict):
    """How `contender` is to load a model. The `floor` only reads the files of `checkpoint`."""

    kind: Literal["aotc", "eager", "compile", "floor"]
    model: str
    device: str
    dtype: str
    random: bool
    trusted: bool
    load: NotRequired[dict[str, Any]]  # keywords of `aotc.load`
    mode: NotRequired[str]  # of `torch.compile`
    checkpoint: NotRequired[list[str]]


class KernelTime(NamedTuple):
    """A GPU kernel's launches and time, for each new token."""

    name: str
    launches: float
    microseconds: float


@dataclass(frozen=True)
class Load:
    """One call of `generate`: how many prompts, and the tokens in and out of each.

    Prompts are drawn afresh for each call, so none starts as an earlier one did. Those of one call have their
    first `shared` tokens in common.
    """

    batch: int
    prompt: int
    new: int
    shared: int = field(default=0, repr=False)


class Contender:
    """A process that has loaded the model in one way. `loaded_bytes` is what that took.

    `used_bytes` also counts what its calls have kept, such as a KV store and the memory of CUDA graphs.
    """

    def __init__(self, name: str, job: Job) -> None:
        self._name, self.loaded_bytes, self.used_bytes = name, 0, 0
        command = [sys.executable, "-P", "-m", "aotc.bench.contender", json.dumps(job)]
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | child_variables(),
        )

    def generate(self, load: Load) -> float:
        """The seconds that one call takes."""
        return self._ask(load, profiled=False)

    def profile(self, load: Load) -> list[KernelTime]:
        """The GPU kernels that take longest in one call."""
        return [KernelTime(*row) for row in self._ask(load, profiled=True)]

    def _ask(self, load: Load, profiled: bool) -> Any:
        with contextlib.suppress(BrokenPipeError):
            print(
                json.dumps([load.batch, load.prompt, load.new, load.shared, profiled]),
                file=self._process.stdin,
                flush=True,
            )
        if (answer := answers.receive(self._process.stdout)) is None:
            raise Error(f"the process that runs {self._name} stopped", "look at its output, above")
        if "error" in answer:
            raise Error(f"{self._name} failed: {answer['error']}", answer["hint"])
        self.loaded_bytes, self.used_bytes = answer["loaded_bytes"], answer["used_bytes"]
        return answer["result"]

    def close(self) -> None:
        """Ends the process."""
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()


def make_jobs(
    model: str, store: Store, manifest: Manifest, peers: Iterable[str], random: bool, trusted: bool = False
) -> dict[str, Job]:
    """The bundle, as `aotc`, and each peer on the same device, dtype and weights."""
    device = manifest.target.device
    trusted = trusted and has_remote_code(manifest)
    eager = Job(
        kind="eager", model=model, device=device, dtype=manifest.recipe.dtype, random=random, trusted=trusted
    )
    usual_mode = "reduce-overhead" if device == "cuda" else "default"
    every: dict[str, Job] = {
        "aotc": eager | {"kind": "aotc", "load": {"cache_dir": str(store.root), "key": manifest.key}},
        "eager": eager,
        "compile": eager | {"kind": "compile", "mode": usual_mode},
        "max-autotune": eager | {"kind": "compile", "mode": "max-autotune"},
    }
    return {name: every[name] for name in ("aotc", *peers)}


@contextlib.contextmanager
def warmed(jobs: Mapping[str, Job], load: Load) -> Iterator[dict[str, Contender]]:
    """A running contender for each job, with all that it compiles or captures for `load` done."""

    def warm(name: str) -> None:
        # A static cache is compiled for its length, so torch.compile must see the whole call, twice.
        # On a GPU eager must too: it is several times slower the first time that it meets a length.
        is_short = name == "eager" and jobs[name]["device"] == "cpu"
        for _ in range(2):
            contenders[name].generate(Load(load.batch, load.prompt, min(4, load.new)) if is_short else load)

    with contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(contextlib.closing(Contender(name, job))) for name, job in jobs.items()
        }
        with ThreadPoolExecutor(len(jobs) if jobs["aotc"]["device"] == "cuda" else 1) as pool:
            list(pool.map(warm, contenders))
        yield contenders


def race(contenders: Mapping[str, Contender], load: Load, rounds: int) -> dict[str, float]:
    """Each contender's new tokens a second, over the whole call."""
    seconds = in_turns({name: partial(each.generate, load) for name, each in contenders.items()}, rounds)
    return {name: load.batch * load.new / taken for name, taken in seconds.items()}


def start_up(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """The seconds from the start of a process to its first token."""

    def first_token(name: str) -> float:
        started = time.perf_counter()
        with contextlib.closing(Contender(name, jobs[name])) as contender:
            # torch.compile's first compiled token is its second.
            contender.generate(Load(1, 5, 2 if jobs[name]["kind"] == "compile" else 1))
            return time.perf_counter() - started

    measures: dict[str, Callable[[], float]] = {name: partial(first_token, name) for name in jobs}
    return in_turns(measures, rounds)
