"""Starts, feeds and stops one worker process."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aotc.compiler.backend import toolchain

# All that a worker inherits: how to find Python, its packages and the compiler's own programs.
_INHERITED = (
    "PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE",
    "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX",
)  # fmt: skip


class WorkerProcess:
    """Runs `module`, which takes one JSON request a line and answers each with one line."""

    def __init__(self, module: str, settings: Mapping[str, object], sees_gpu: bool, scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="worker-", dir=scratch)).absolute()
        with open(self.folder / "log", "wb") as log:
            # In a session of its own, so that one signal stops the worker and the compilers that it runs.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=_environment(self.folder, sees_gpu),
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def fileno(self) -> int:
        """What to wait on for the next reply."""
        return self._replies.fileno()

    def send(self, request: Mapping[str, object]) -> None:
        """Starts a job. If the worker has died, `receive` says so."""
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()

    def receive(self) -> dict[str, Any]:
        """The reply to the last request, which has an `error` and a `hint` if the job failed.

        If a signal ended the worker, `signal` is its number.
        """
        line = self._replies.readline()
        if line.endswith(b"\n"):
            return json.loads(line)
        self.stop()
        status = self._process.returncode
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last_words = (self.folder / "log").read_text(errors="replace").strip().splitlines()[-5:]
        hint = "if memory ran out, build with fewer --jobs" if status == -signal.SIGKILL else None
        return {
            "error": "\n".join([f"the worker process {how}", *last_words]),
            "hint": hint,
            "signal": max(-status, 0),
        }

    def stop(self) -> None:
        """Ends the worker and everything that it started."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()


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
        "TMPDIR": str(folder),
        "OMP_NUM_THREADS": "1",
        "OMP_WAIT_POLICY": "PASSIVE",  # a check runs several threads, on cores that compilers are using
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TRITON_DISABLE_LINE_INFO": "1",  # it would put this machine's paths in the kernels
    }
