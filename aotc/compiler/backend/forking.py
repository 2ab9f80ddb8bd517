"""Makes workers by forking one process, so that torch is imported and warmed up once for all of them.

Each worker has a control socket. The server writes a byte to it just before it forks. When the build shuts
that socket, the server ends the worker and writes its exit status.
"""

import contextlib
import os
import select
import selectors
import signal
import socket
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from aotc.compiler.backend.process import LOG, Ending, Spawned, own_variables, socket_pair

_NAME_BYTES = 64  # of a request, which names the worker's folder


class ForkServer:
    """The build's end of a process that runs `module`, which calls `serve_forks`."""

    def __init__(self, module: str, settings: Mapping[str, object], sees_gpu: bool, scratch: Path) -> None:
        self._channel, theirs = socket_pair()
        with theirs:
            self._process = Spawned(module, settings, sees_gpu, scratch, theirs)

    def fork(self, channel: socket.socket) -> "_Forked":
        """A worker on `channel`. This does not wait for the server to be ready."""
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=self._process.folder))
        request = folder.name.encode().ljust(_NAME_BYTES)
        control, theirs = socket_pair()
        # If the server has died, the worker's channel closes, and its ending is the server's.
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._channel, [request], [channel.fileno(), theirs.fileno()])
        return _Forked(self, control, folder)

    def stop(self) -> Ending:
        """Ends the server. A worker that is still running ends when its own channel closes."""
        self._process.kill()
        ending = self._process.wait()
        self._channel.close()
        return ending


class _Forked:
    """A worker that `server` has been asked for."""

    def __init__(self, server: ForkServer, control: socket.socket, folder: Path) -> None:
        self._server, self._control, self._log = server, control, folder / LOG

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def wait(self, has_hung_up: bool) -> Ending:
        with self._control as control, contextlib.suppress(ConnectionError):
            try:
                control.recv(1, 0 if has_hung_up else socket.MSG_DONTWAIT)
            except BlockingIOError:  # It has not been forked, so it has no work to stop.
                return Ending(-signal.SIGKILL, self._log)
            if status := control.recv(_NAME_BYTES):
                return Ending(int(status), self._log)
        return self._server.stop()


def end_with_build() -> None:
    """Ends the server and its helpers when the build's process ends, even while torch is being imported."""

    def watch() -> None:
        hangup = select.poll()
        hangup.register(0, select.POLLHUP)
        hangup.poll()
        os.killpg(0, signal.SIGKILL)

    # It holds no lock while it waits, so a fork is safe.
    threading.Thread(target=watch, daemon=True).start()


def serve_forks() -> None:
    """Forks for each request. It returns only in a worker, whose standard streams are then its own."""
    with selectors.PollSelector() as selector, socket.socket(fileno=os.dup(0)) as build:
        selector.register(build, selectors.EVENT_READ)
        controls: dict[int, int] = {}
        while True:
            ready = [key.fd for key, _ in selector.select()]
            ended = {control: controls.pop(control) for control in ready if control in controls}
            for control, worker in ended.items():
                selector.unregister(control)
                # It may not have made its group yet.
                for kill in (os.kill, os.killpg):
                    with contextlib.suppress(ProcessLookupError):
                        kill(worker, signal.SIGKILL)
            for control, worker in ended.items():
                _say(control, str(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))
                os.close(control)
            if build.fileno() in ready:
                name, sockets, _, _ = socket.recv_fds(build, _NAME_BYTES, 2)
                if not name:
                    os.killpg(0, signal.SIGKILL)
                channel, control = sockets
                _say(control, ".")
                controls[control] = os.fork()
                if not controls[control]:
                    return _become_worker(Path(name.decode().strip()).absolute(), channel, [*controls])
                selector.register(control, selectors.EVENT_READ)
                os.close(channel)


def _say(control: int, text: str) -> None:
    with contextlib.suppress(ConnectionError):
        os.write(control, text.encode())


def _become_worker(folder: Path, channel: int, controls: list[int]) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ |= own_variables(folder)
    tempfile.tempdir = None
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT, 0o600)
    for stream, file in enumerate((channel, channel, log)):
        os.dup2(file, stream)
    for file in (channel, log, *controls):
        os.close(file)
