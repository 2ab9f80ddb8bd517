"""Starts, feeds and stops one worker process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from aotc.compiler.backend import toolchain

LOG = "log"
# All that a worker inherits: how to find Python, its packages and the compiler's own programs.
_INHERITED = (
    "PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE",
    "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX",
)  # fmt: skip


class Ending(NamedTuple):
    """A process's exit status, which is negative for a signal, and the file that has what it printed."""

    status: int
    log: Path


class Child(Protocol):
    """A process that the build has started."""

    def kill(self) -> None:
        """Has it end, with everything that it started."""

    def wait(self, has_hung_up: bool) -> Ending:
        """Waits for it, once it has been killed. If it `has_hung_up`, it had ended by itself."""


class Spawned:
    """A new Python that runs `module`, with `channel` for its standard input and output."""

    def __init__(
        self,
        module: str,
        settings: Mapping[str, object],
        sees_gpu: bool,
        scratch: Path,
        channel: socket.socket,
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="worker-", dir=scratch)).absolute()
        with open(self.folder / LOG, "wb") as log:
            # In a session of its own, so that one signal stops it and the compilers that it runs.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(settings)],
                stdin=channel.fileno(),
                stdout=channel.fileno(),
                stderr=log,
                cwd=self.folder,
                env=_environment(self.folder, sees_gpu),
                start_new_session=True,
            )

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, has_hung_up: bool = False) -> Ending:
        return Ending(self._process.wait(), self.folder / LOG)


class WorkerProcess:
    """The process that `start` gives, which takes one JSON request a line and answers each with one line."""

    def __init__(self, start: Callable[[socket.socket], Child]) -> None:
        self._channel, theirs = socket_pair()
        with theirs:
            self._child = start(theirs)
        self._replies = self._channel.makefile("rb")
        self._ending: Ending | None = None

    def fileno(self) -> int:
        """What to wait on for the next reply."""
        return self._channel.fileno()

    def send(self, request: Mapping[str, object]) -> None:
        """Starts a job. If the worker has died, `receive` says so."""
        with contextlib.suppress(ConnectionError):
            self._channel.sendall(json.dumps(request).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        """The reply to the last request, which has an `error` and a `hint` if the job failed.

        If a signal ended the worker, `signal` is its number.
        """
        with contextlib.suppress(ConnectionError):
            if (line := self._replies.readline()).endswith(b"\n"):
                return json.loads(line)
        status, log = self.stop(has_hung_up=True)
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last_words = log.read_text(errors="replace").strip().splitlines()[-5:] if log.exists() else []
        hint = "if memory ran out, build with fewer --jobs" if status == -signal.SIGKILL else None
        return {
            "error": "\n".join([f"the worker process {how}", *last_words]),
            "hint": hint,
            "signal": max(-status, 0),
        }

    def kill(self) -> None:
        """Has the worker end, with everything that it started, and does not wait."""
        self._child.kill()

    def stop(self, has_hung_up: bool = False) -> Ending:
        """Ends the worker and everything that it started."""
        if self._ending is None:
            self.kill()
            self._ending = self._child.wait(has_hung_up)
            self._replies.close()
            self._channel.close()
        return self._ending


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets, which block whatever default timeout the user's program has set."""
    pair = socket.socketpair()
    for each in pair:
        each.setblocking(True)
    return pair


def own_variables(folder: Path) -> dict[str, str]:
    """The variables that keep a worker's files in its `folder`."""
    return {"TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}


def _environment(folder: Path, sees_gpu: bool) -> dict[str, str]:
    """A worker's variables. They are listed, not filtered, so that no setting of torch's slips through."""
    inherited = (*_INHERITED, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER") if sees_gpu else _INHERITED
    packages = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {
        # Hiding the GPU makes a machine that has one build what a machine without one builds.
        **({} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}),
        **{name: os.environ[name] for name in inherited if name in os.environ},
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *packages]),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
        "LC_ALL": "C",
        "USER": "aotc",  # torch asks for a name, which an arbitrary uid lacks
        "CXX": toolchain.compiler() or "g++",
        **own_variables(folder),
        "SYMPY_CACHE_SIZE": "50000",  # one piece with dynamic sizes overflows the usual thousand
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",  # a check runs several threads, on cores that compilers are using
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(folder / "triton"),  # forked workers share it, as pieces share kernels
        "TRITON_DISABLE_LINE_INFO": "1",  # it would put this machine's paths in the kernels
    }
