"""The worker's end of `WorkerProcess`: reads requests from standard input, and answers each."""

import contextlib
import json
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from aotc.errors import Error

_MOST_MESSAGE_LINES = 8


class RequestLoop:
    """Made first thing, so that a worker ends with its parent even while it is still importing torch."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def serve(self, answer: Callable[[Any], Mapping[str, object]], hint: str) -> None:
        """Answers requests until the parent closes the channel or dies. `hint` is for errors with none."""
        while True:
            request = json.loads(self._requests.get())
            try:
                reply = answer(request)
            except Exception as error:
                traceback.print_exc()
                reply = _failure(error, hint)
            print(json.dumps(reply), file=self._replies, flush=True)

    def rehearse(self, work: Callable[[], object]) -> None:
        """Does `work`, which loads what the first request will need, unless that request is here already."""
        # A request that meets the same fault reports it.
        with contextlib.suppress(Exception):
            if self._requests.empty():
                work()

    def _listen(self) -> None:
        # The channel closes however the parent ends, and the worker must not outlive it.
        with open(0, "rb", closefd=False) as channel, contextlib.suppress(ConnectionError):
            for line in channel:
                self._requests.put(line)
        os.killpg(os.getpid(), signal.SIGKILL)


def _failure(error: Exception, hint: str) -> dict[str, str | None]:
    """The reply for a failed job. torch wraps errors in others, so an aotc.Error may lie deeper."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Error):
            return {"error": cause.message, "hint": cause.hint}
        cause = cause.__cause__ or cause.__context__
    lines = [line[:300] for line in f"{type(error).__name__}: {error}".splitlines() if line.strip()]
    return {"error": "\n".join(lines[:_MOST_MESSAGE_LINES]), "hint": hint}
