"""Compiles and checks jobs in parallel, each at most once however many builds share the store."""

import contextlib
import hashlib
import math
import re
import selectors
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from aotc.cache.checks import Check
from aotc.compiler.backend import toolchain
from aotc.compiler.backend.crew import Crew, start_checker, verdict_of
from aotc.compiler.backend.forking import ForkServer
from aotc.compiler.backend.jobs import (
    Built,
    CompileRequest,
    Job,
    PieceJob,
    Rejected,
    WorkerSettings,
    action_key,
    as_expr,
    describe,
    is_spare,
    is_tuned,
    known_launches,
)
from aotc.compiler.backend.process import WorkerProcess
from aotc.compiler.check.sizes import free_symbols
from aotc.errors import BuildError
from aotc.events import BuildSettings
from aotc.platform import host
from aotc.platform.target import Target
from cache_store import Store, Writer

_MOST_WARM_WORKERS = 16  # started before the number of jobs is known
_COMPILERS_FOR_A_CHECKER = 6
_LOCK_RETRY_SECONDS = 0.1


@dataclass
class _Task:
    """A job under way. `found` is set if the store has its object and only a dump is wanted.

    `compiled` is the compiler's last reply, and `first_fault` is how its first code failed its check.
    """

    action: str
    job: Job
    lock: contextlib.ExitStack
    found: Built | None
    compiled: dict[str, Any] = field(default_factory=dict)
    first_fault: str = ""


class Pool:
    """The workers of one build. Leaving the `with` block stops them."""

    def __init__(self, target: Target, level: int, writer: Writer, settings: BuildSettings) -> None:
        self._target, self._level, self._writer, self._settings = target, level, writer, settings
        self._tuned = is_tuned(target, level)
        self._launches = known_launches(writer.store) if self._tuned else None
        self._is_runnable = can_run(target)
        self._server: ForkServer | None = None
        self._compilers: Crew[_Task] = Crew(self._start_compiler, settings.jobs)
        checkers = -(-settings.jobs // _COMPILERS_FOR_A_CHECKER)
        self._checkers: Crew[_Task] = Crew(lambda: start_checker(target, writer.scratch), checkers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._checkers.kill()
        self._compilers.kill()
        self._compilers.stop()
        if self._server:
            self._server.stop()
        self._checkers.stop()

    def warm(self) -> None:
        """Starts workers, which import torch and compile headers while the caller traces."""
        # Whatever goes wrong here goes wrong again in `compile`, which reports it.
        with contextlib.suppress(OSError, BuildError):
            self._compilers.warm(_MOST_WARM_WORKERS)
            if self._is_runnable:
                self._checkers.warm(_MOST_WARM_WORKERS)

    def compile(self, jobs: Sequence[Job]) -> list[Built | Rejected]:
        """The checked artifact of each job, in order."""
        actions = [action_key(job, self._target, self._level) for job in jobs]
        waiting: dict[str, Job] = {}
        for action, job in sorted(zip(actions, jobs, strict=True), key=lambda pair: -_effort(pair[1])):
            waiting.setdefault(action, job)
        total = len(waiting)
        done: dict[str, Built | Rejected] = {}

        def finish(action: str, job: Job, result: Built | Rejected) -> None:
            done[action] = result
            verb = "rejected" if isinstance(result, Rejected) else "reused" if result.reused else "compiled"
            self._settings.progress.advance(len(done), total, f"{verb} {job.label}")

        with contextlib.ExitStack() as undo:
            while len(done) < total:
                for action, job in list(waiting.items()):
                    found = self._find(action)
                    if found and self._settings.dump is None:
                        finish(action, waiting.pop(action), found)
                    elif self._compilers.has_room() and self._begin(action, job, undo):
                        del waiting[action]
                # A job that waits while a worker is free is locked by another build: look again soon.
                for crew, worker in self._answered(retry=bool(waiting) and self._compilers.has_room()):
                    task, reply = crew.collect(worker)
                    follow = self._compiled if crew is self._compilers else self._checked
                    if result := follow(task, reply):
                        task.lock.close()
                        finish(task.action, task.job, result)
        return [done[action] for action in actions]

    def _start_compiler(self) -> WorkerProcess:
        self._server = self._server or self._start_server()
        return WorkerProcess(self._server.fork)

    def _start_server(self) -> ForkServer:
        for problem, fix in toolchain.problems(self._target):
            raise BuildError(problem, fix)
        is_gpu, timed = self._target.device == "cuda", self._tuned and self._is_runnable
        settings: WorkerSettings = {
            "target": self._target.name,
            "timed": timed,
            "cuda_includes": [str(folder) for folder in toolchain.cuda_includes()] if is_gpu else [],
            "temp": tempfile.gettempdir(),
            "jobs": self._settings.jobs,
        }
        return ForkServer("aotc.compiler.backend.worker", settings, timed, self._writer.scratch)

    def _find(self, action: str) -> Built | None:
        found = self._writer.find_action(action)
        return _built(*found, reused=True) if found else None

    def _begin(self, action: str, job: Job, undo: contextlib.ExitStack) -> bool:
        """Hands `job` to a worker, unless another build is compiling it or has just done so."""
        with contextlib.ExitStack() as lock:
            if not lock.enter_context(self._writer.lock_action(action, blocking=False)):
                return False
            found = self._find(action)
            if found and self._settings.dump is None:
                return False
            task = _Task(action, job, undo.enter_context(lock.pop_all()), found)
        # If the build fails, the workers stop before the job's lock is let go.
        undo.callback(self._abandon)
        self._submit(task)
        return True

    def _submit(self, task: _Task) -> None:
        dump = self._settings.dump
        request: CompileRequest = {
            "job": describe(task.job),
            "dump": str(_dump_file(dump, task.job.label)) if dump else None,
            "link": task.found is None,
            "launches": self._launches,
            "safer": bool(task.found.check.safer if task.found else task.first_fault),
            "runnable": self._is_runnable,
        }
        self._compilers.submit(task, request)

    def _answered(self, retry: bool) -> list[tuple[Crew[_Task], WorkerProcess]]:
        with selectors.DefaultSelector() as selector:
            for crew in (self._compilers, self._checkers):
                for worker in crew.busy:
                    selector.register(worker, selectors.EVENT_READ, (crew, worker))
            if not selector.get_map() and not retry:
                return []
            return [key.data for key, _ in selector.select(_LOCK_RETRY_SECONDS if retry else None)]

    def _compiled(self, task: _Task, reply: dict[str, Any]) -> Built | Rejected | None:
        """Takes a task on from its compiler's reply. Gives its result, if it has one yet."""
        if "error" in reply:
            if task.first_fault and "signal" not in reply:
                return Rejected(task.first_fault)
            if is_spare(task.job) and "signal" not in reply:
                return Rejected(f"it did not compile: {reply['error']}")
            raise BuildError(f"{task.job.label} did not compile: {reply['error']}", reply["hint"])
        if task.found:
            return task.found
        task.compiled = reply
        if not self._is_runnable or "file" not in reply:
            return self._checked(task, reply["verdict"])
        request = {"job": describe(task.job), "file": reply["file"], "fence": reply.get("fence")}
        self._checkers.submit(task, request | reply["info"])
        return None

    def _checked(self, task: _Task, reply: dict[str, Any]) -> Built | Rejected | None:
        """Takes a task on from the verdict on its code. Gives its result, if it has one yet."""
        verdict = verdict_of(reply)
        if "error" in verdict:
            raise BuildError(f"{task.job.label} could not be checked: {verdict['error']}", verdict["hint"])
        if "wrong" in verdict:
            if task.first_fault or not task.compiled.get("has_safer"):
                return Rejected(verdict["wrong"])
            task.first_fault = verdict["wrong"]
            self._submit(task)
            return None
        check = Check(verdict["how"], verdict.get("why", ""), task.first_fault)
        info = task.compiled["info"] | {"check": check.record()}
        file = self._writer.add_object(Path(task.compiled["file"]).read_bytes(), ".so")
        self._writer.record_action(task.action, file, info)
        return _built(file, info, reused=False)

    def _abandon(self) -> None:
        self._compilers.abandon()
        self._checkers.abandon()


def can_run(target: Target) -> bool:
    """Whether this machine runs code for `target`."""
    hardware = host.gpu(0) if target.device == "cuda" else host.cpu()
    return hardware is not None and hardware.runs(target)


def is_cached(job: Job, target: Target, level: int, store: Store) -> bool:
    """Whether a build would reuse the artifact of `job`. Writes nothing."""
    found = store.read_action(action_key(job, target, level))
    return found is not None and (store.root / found[0]).is_file()


def _effort(job: Job) -> float:
    """About how long a job takes. The longest start first, so that no worker is left to finish alone."""
    if not isinstance(job, PieceJob):
        return math.inf
    return len(job.piece.steps) * (1 + len(free_symbols(job.piece.inputs, job.sizes)))


def _built(file: str, info: dict[str, Any], reused: bool) -> Built:
    guards = tuple(as_expr(guard) for guard in info.get("guards", ()))
    widens = tuple(info.get("widens", ()))
    return Built(file, guards, info["requires"], reused, widens, Check.of(info.get("check")))


def _dump_file(folder: Path, label: str) -> Path:
    name = re.sub(r"[^\w.=]+", "-", label).strip("-.") or "job"
    if len(name.encode()) > 200:
        name = f"{name[:50]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    return folder.absolute() / f"{name}.cpp"
