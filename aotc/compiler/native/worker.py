"""The worker process: reads jobs from its standard input and compiles each to a shared object."""

import contextlib
import gc
import json
import os
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from aotc.bundle.collector import SELDOM
from aotc.bundle.errors import Error
from aotc.bundle.target import Target
from aotc.compiler.native import cxx, prebuilt
from aotc.compiler.native.jobs import LAUNCHES, Launches

_MOST_MESSAGE_LINES = 8


def main() -> None:
    """Answers requests until the parent closes the pipe or dies."""
    settings = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    target = Target(settings["target"])
    compiler = cxx.compiler_for(target, settings["cuda_includes"])
    shared = prebuilt.folder_for(compiler, Path(settings["temp"]))
    threading.Thread(target=_prebuild, args=(compiler, shared), daemon=True).start()

    # Imported only now, so that the threads above run during the seconds that it takes.
    gc.set_threshold(*SELDOM)
    from aotc.compiler.native.generate import Generator

    gc.freeze()
    generator = Generator(target, shared.parent / "tuning.lock" if settings["timed"] else None)
    while True:
        request = json.loads(requests.get())
        try:
            if "library" in request["job"]:
                reply = _reply(cxx.link_library(compiler, request["job"]["library"], Path.cwd()))
            else:
                sources, chosen = generator.generate(request["job"], request["launches"])
                if request["dump"]:
                    _dump(sources, Path(request["dump"]))
                reply = _link(compiler, shared, sources, chosen) if request["link"] else {}
        except Exception as error:
            traceback.print_exc()
            reply = _failure(error)
        print(json.dumps(reply), file=replies, flush=True)


def _listen(requests: "queue.SimpleQueue[bytes]") -> None:
    """Passes requests on. The pipe closes however the parent ends, and the worker must not outlive it."""
    with open(0, "rb", closefd=False) as pipe:
        for line in pipe:
            requests.put(line)
    os.killpg(os.getpid(), signal.SIGKILL)


def _prebuild(compiler: cxx.Compiler, shared: Path) -> None:
    # The first job tries again, and reports the failure.
    with contextlib.suppress(Error, OSError):
        prebuilt.prepare(compiler, shared, wait=False)


def _dump(sources: cxx.Sources, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sources.code)
    except OSError as error:
        raise Error(
            f"{path} cannot be written: {error.strerror}", "name another folder with --dump"
        ) from error


def _link(compiler: cxx.Compiler, shared: Path, sources: cxx.Sources, chosen: Launches) -> dict[str, Any]:
    prebuilt.prepare(compiler, shared, wait=True)
    file = cxx.link(compiler, sources, shared, Path.cwd())
    return _reply(
        file, guards=sources.guards, widens=sources.widens, **({LAUNCHES: chosen} if chosen else {})
    )


def _reply(file: Path, **info: Any) -> dict[str, Any]:
    return {"file": str(file), "info": {**info, "requires": cxx.requirements(file)}}


def _failure(error: Exception) -> dict[str, Any]:
    """The reply for a failed job. torch wraps errors in its own, so one of ours may lie deeper."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Error):
            return {"error": cause.message, "hint": cause.hint}
        cause = cause.__cause__ or cause.__context__
    lines = [line[:300] for line in f"{type(error).__name__}: {error}".splitlines() if line.strip()]
    return {"error": "\n".join(lines[:_MOST_MESSAGE_LINES]), "hint": "-O0 builds without Inductor"}


if __name__ == "__main__":
    main()
