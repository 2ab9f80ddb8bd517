"""Runs the server in this process, from a loaded model to the exit."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import uvicorn

from aotc.api.failures import as_error
from aotc.errors import Error
from aotc.server import limits
from aotc.server.app import handlers_for, make_app
from aotc.server.endpoints import Traffic
from aotc.server.metrics import Metrics
from aotc.server.ranks import Follower, Leader, Watch
from aotc.server.refusals import Refusal
from aotc.server.settings import BACKLOG, Settings
from aotc.server.visits import log

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAST_WORDS_SECONDS = 2  # for clients to take their errors
_KEEP_ALIVE_SECONDS = 75  # longer than the clients and proxies that would reuse a connection as it closes
# The engine gives up the GIL at each call of torch, and by default may wait 5 ms to have it back.
_SWITCH_SECONDS = 2e-4


def serve(model: Any, settings: Settings, listener: socket.socket) -> None:
    """Answers requests until a signal comes. If the engine or a rank dies, the process exits with 1."""
    _set_up_process()
    asyncio.run(_Service(model, settings).run(listener))


def serve_as_follower(model: Any) -> None:
    """Does the part of a rank other than 0, which a signal does not stop before rank 0 has finished."""
    _set_up_process()
    follower = Follower(model)
    watch = Watch(on_stop=lambda: None, on_loss=_die)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: watch.ask_to_stop())
    try:
        follower.follow()
    except Exception as error:
        _die(as_error(error))
    watch.close()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals alone. uvicorn would raise them again, and so give a clean stop a failing status."""
        yield


class _Service:
    def __init__(self, model: Any, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._traffic = Traffic()
        self._stopping, self._ended = asyncio.Event(), asyncio.Event()
        self._signals = 0
        self._failure: Error | None = None

    async def run(self, listener: socket.socket) -> None:
        loop, model, settings = asyncio.get_running_loop(), self._model, self._settings
        metrics, watch = Metrics(), None
        leader = Leader(model) if model.manifest.recipe.ranks > 1 else None
        handlers, runner = handlers_for(model, settings, metrics, self._fail, leader)
        if leader:
            watch = Watch(
                on_stop=lambda: loop.call_soon_threadsafe(self._stopping.set),
                on_loss=lambda error: loop.call_soon_threadsafe(self._fail, error),
            )
        config = uvicorn.Config(
            make_app(model, handlers, settings, metrics, self._traffic),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = _Uvicorn(config)
        for number in _SIGNALS:
            loop.add_signal_handler(number, self._on_signal)
        # A full collection would otherwise look through all of torch, and stall every stream.
        gc.freeze()
        host, port = listener.getsockname()[:2]
        log.info(f"serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        serving = asyncio.create_task(server.serve([listener]))
        serving.add_done_callback(lambda _: self._stop_now())
        await self._stopping.wait()
        server.should_exit = True
        await self._drain(serving)

        def close() -> None:
            runner.close()
            if leader and watch:
                leader.dismiss()
                watch.close()

        # A step may be long, and one that waits for a lost rank never ends.
        if self._failure is None:
            closing = loop.run_in_executor(None, close)
            await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
            if closing.done() and self._failure is None:
                return closing.result()
        _die(self._failure)

    async def _drain(self, serving: "asyncio.Task[None]") -> None:
        """Waits for the open requests, and gives an error to those that outlast the bound."""
        log.info(f"stopping, with {len(self._traffic.tasks)} open requests")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), limits.DRAIN_SECONDS)
        self._traffic.end(Refusal("the server stopped before the answer was complete", status=503))
        await asyncio.wait([serving], timeout=_LAST_WORDS_SECONDS)
        if not serving.done():
            # What is left is clients that do not read, and uvicorn would log a traceback for each.
            logging.getLogger("uvicorn").setLevel(logging.CRITICAL)
        elif error := serving.exception():
            self._fail(error)

    def _on_signal(self) -> None:
        self._signals += 1
        self._stopping.set()
        if self._signals > 1:
            self._ended.set()

    def _fail(self, cause: BaseException) -> None:
        self._failure = self._failure or as_error(cause)
        self._traffic.end(Refusal(f"the server has failed: {self._failure.message}", status=500))
        self._stop_now()

    def _stop_now(self) -> None:
        self._stopping.set()
        self._ended.set()


def _set_up_process() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    for logger, level in ((log, logging.INFO), (logging.getLogger("uvicorn"), logging.WARNING)):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    sys.setswitchinterval(_SWITCH_SECONDS)
    # Each connection takes a descriptor, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _die(error: Error | None) -> NoReturn:
    """Ends the process at once, since the interpreter's own exit would wait for threads and ranks."""
    if error is not None:
        print(f"error: {error}", file=sys.stderr, flush=True)
    os._exit(0 if error is None else 1)
