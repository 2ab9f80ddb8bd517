"""Compiles jobs in parallel, each at most once however many builds share the store."""

import contextlib
import hashlib
import re
import selectors
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from aotc.bundle import host
from aotc.bundle.errors import BuildError
from aotc.bundle.events import BuildOptions
from aotc.bundle.expr import Expr
from aotc.bundle.target import Target
from aotc.compiler.native import toolchain
from aotc.compiler.native.jobs import Built, Job, action_key, describe, is_tuned, known_launches
from aotc.compiler.native.process import WorkerProcess
from cache_store import Store, Writer

# Started before the number of jobs is known; a decoder has about this many.
_MOST_WARM_WORKERS = 12
_LOCK_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class _Running:
    """A job that a worker has. `found` is set if the store has its object and only a dump is wanted."""

    action: str
    job: Job
    lock: contextlib.ExitStack
    found: Built | None


class Pool:
    """The workers of one build. Leaving the `with` block stops them."""

    def __init__(self, target: Target, level: int, writer: Writer, options: BuildOptions) -> None:
        self._target, self._level, self._writer, self._options = target, level, writer, options
        self._tuned = is_tuned(target, level)
        self._launches = known_launches(writer.store) if self._tuned else None
        self._idle: list[WorkerProcess] = []
        self._busy: dict[WorkerProcess, _Running] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._abandon()
        while self._idle:
            self._idle.pop().stop()

    def warm(self) -> None:
        """Starts workers, which import torch and compile headers while the caller traces."""
        # Whatever goes wrong here goes wrong again in `compile`, which reports it.
        with contextlib.suppress(OSError, BuildError):
            while len(self._idle) < min(self._options.jobs, _MOST_WARM_WORKERS):
                self._idle.append(self._start())

    def compile(self, jobs: Sequence[Job]) -> list[Built]:
        """The artifact of each job, in order."""
        actions = [action_key(job, self._target, self._level) for job in jobs]
        waiting: dict[str, Job] = {}
        for action, job in zip(actions, jobs, strict=True):
            waiting.setdefault(action, job)
        total = len(waiting)
        done: dict[str, Built] = {}

        def finish(action: str, job: Job, built: Built) -> None:
            done[action] = built
            verb = "reused" if built.reused else "compiled"
            self._options.progress.advance(len(done), total, f"{verb} {job.label}")

        try:
            while len(done) < total:
                for action, job in list(waiting.items()):
                    found = self._find(action)
                    if found and self._options.dump is None:
                        finish(action, waiting.pop(action), found)
                    elif len(self._busy) < self._options.jobs and self._begin(action, job):
                        del waiting[action]
                # A job that waits while a worker is free is locked by another build: look again soon.
                retry = bool(waiting) and len(self._busy) < self._options.jobs
                for worker in self._answered(retry):
                    running = self._busy[worker]
                    finish(running.action, running.job, self._collect(worker))
        finally:
            self._abandon()
        return [done[action] for action in actions]

    def _start(self) -> WorkerProcess:
        for problem, fix in toolchain.problems(self._target):
            raise BuildError(problem, fix)
        timed = self._tuned and host.gpu(0) == self._target
        return WorkerProcess(self._target, timed, self._writer.scratch)

    def _find(self, action: str) -> Built | None:
        found = self._writer.find_action(action)
        return _built(*found, reused=True) if found else None

    def _begin(self, action: str, job: Job) -> bool:
        """Hands `job` to a worker, unless another build is compiling it or has just done so."""
        with contextlib.ExitStack() as lock:
            if not lock.enter_context(self._writer.lock_action(action, blocking=False)):
                return False
            found, dump = self._find(action), self._options.dump
            if found and dump is None:
                return False
            request = {
                "job": describe(job),
                "dump": dump and str(_dump_file(dump, job.label)),
                "link": found is None,
                "launches": self._launches,
            }
            worker = self._idle.pop(0) if self._idle else self._start()
            self._busy[worker] = _Running(action, job, lock.pop_all(), found)
        worker.send(request)
        return True

    def _answered(self, retry: bool) -> list[WorkerProcess]:
        if not self._busy and not retry:
            return []
        with selectors.DefaultSelector() as selector:
            for worker in self._busy:
                selector.register(worker, selectors.EVENT_READ, worker)
            return [key.data for key, _ in selector.select(_LOCK_RETRY_SECONDS if retry else None)]

    def _collect(self, worker: WorkerProcess) -> Built:
        running, reply = self._busy[worker], worker.receive()
        if "error" in reply:
            raise BuildError(f"{running.job.label} did not compile: {reply['error']}", reply["hint"])
        built = running.found
        if built is None:
            file = self._writer.add_object(Path(reply["file"]).read_bytes(), ".so")
            self._writer.record_action(running.action, file, reply["info"])
            built = _built(file, reply["info"], reused=False)
        self._busy.pop(worker).lock.close()
        self._idle.append(worker)
        return built

    def _abandon(self) -> None:
        while self._busy:
            worker, running = self._busy.popitem()
            worker.stop()
            running.lock.close()


def is_cached(job: Job, target: Target, level: int, store: Store) -> bool:
    """Whether a build would reuse the artifact of `job`. Writes nothing."""
    found = store.read_action(action_key(job, target, level))
    return found is not None and (store.root / found[0]).is_file()


def _built(file: str, info: dict[str, Any], reused: bool) -> Built:
    guards = tuple(_as_expr(guard) for guard in info.get("guards", ()))
    return Built(file, guards, info["requires"], reused, tuple(info.get("widens", ())))


def _as_expr(data: Any) -> Expr:
    return tuple(_as_expr(part) for part in data) if isinstance(data, list) else data


def _dump_file(folder: Path, label: str) -> Path:
    name = re.sub(r"[^\w.=]+", "-", label).strip("-.") or "job"
    if len(name.encode()) > 200:
        name = f"{name[:50]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return folder.absolute() / f"{name}.cpp"
