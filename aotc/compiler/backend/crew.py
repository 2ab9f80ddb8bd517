"""Some worker processes of one kind, and the requests that wait for them."""

import collections
import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from aotc.compiler.backend.process import Spawned, WorkerProcess
from aotc.platform.target import Target

Task = TypeVar("Task")
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Crew(Generic[Task]):
    """At most `size` workers, started as they are needed."""

    def __init__(self, start: Callable[[], WorkerProcess], size: int) -> None:
        self._start, self._size = start, size
        self._idle: list[WorkerProcess] = []
        self._waiting: collections.deque[tuple[Task, Mapping[str, object]]] = collections.deque()
        self.busy: dict[WorkerProcess, Task] = {}

    def has_room(self) -> bool:
        """Whether a request would start at once."""
        return len(self.busy) < self._size

    def warm(self, most: int) -> None:
        """Starts workers before there is work for them."""
        while len(self._idle) < min(self._size, most):
            self._idle.append(self._start())

    def submit(self, task: Task, request: Mapping[str, object]) -> None:
        """Has a worker take `request`, now or when one is free."""
        self._waiting.append((task, request))
        self._dispatch()

    def collect(self, worker: WorkerProcess) -> tuple[Task, dict[str, Any]]:
        """A worker's task and its reply. A worker that ran faulty code is not used again."""
        reply = worker.receive()
        task = self.busy.pop(worker)
        if "signal" in reply or "wrong" in reply:
            worker.stop()
        else:
            self._idle.append(worker)
        self._dispatch()
        return task, reply

    def abandon(self) -> None:
        """Stops the workers that are busy, and forgets what waits."""
        self._waiting.clear()
        while self.busy:
            self.busy.popitem()[0].stop()

    def kill(self) -> None:
        """Has every worker end, so that `stop` need not wait for them one after another."""
        for worker in (*self.busy, *self._idle):
            worker.kill()

    def stop(self) -> None:
        """Stops every worker."""
        self.abandon()
        while self._idle:
            self._idle.pop().stop()

    def _dispatch(self) -> None:
        while self._waiting and self.has_room():
            worker = self._idle.pop(0) if self._idle else self._start()
            self.busy[worker], request = self._waiting.popleft()
            worker.send(request)


def start_checker(target: Target, scratch: Path) -> WorkerProcess:
    """A worker that runs artifacts. It is named and not imported, because it uses the runtime."""
    settings, sees_gpu = {"device": target.device}, target.device == "cuda"
    return WorkerProcess(partial(Spawned, "aotc.checker.worker", settings, sees_gpu, scratch))


def verdict_of(reply: dict[str, Any]) -> dict[str, Any]:
    """A checker's reply, with its crash counted as a fault of the artifact that it was running."""
    if reply.get("signal") in _CRASHES:
        return {"wrong": f"it crashed with {signal.Signals(reply['signal']).name}"}
    return {"wrong": "it did not finish"} if reply.get("signal") == signal.SIGALRM else reply
