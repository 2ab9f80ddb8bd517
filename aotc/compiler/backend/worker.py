"""The process that forks the compile workers, which read jobs and compile each to a shared object."""

import contextlib
import gc
import json
import os
import signal
import sys
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from aotc.cache.checks import GRAPH, NOT_CHECKED
from aotc.compiler.backend import cxx, prebuilt
from aotc.compiler.backend.compat.gluon import GluonFailed
from aotc.compiler.backend.forking import end_with_build, serve_forks
from aotc.compiler.backend.jobs import (
    LAUNCHES,
    CompileRequest,
    PieceJob,
    WorkerSettings,
    describe,
    read_piece,
)
from aotc.compiler.backend.request_loop import RequestLoop
from aotc.errors import Error
from aotc.ir.plan import Op, Piece, Ref, TensorType
from aotc.platform.collector import SELDOM
from aotc.platform.frames import with_room_for_frames
from aotc.platform.target import Target

if TYPE_CHECKING:
    from aotc.compiler.backend.generate import Generated, Generator

_NO_GRAPH = "it is a hand-written kernel, which has no graph"
_SOFTMAX = Op("aten.softmax.int", (Ref("x0"), 1), ("v0",))
_FIRST_JOB = PieceJob(Piece({"x0": TensorType(("n", 64), "float32")}, (_SOFTMAX,), ("v0",)), {}, "")
_MOST_PREBUILDERS = 4
_Answer: TypeAlias = Callable[[CompileRequest], dict[str, object]]


def main() -> None:
    """Forks workers, each of which answers requests until the build closes its channel or dies."""
    settings: WorkerSettings = json.loads(sys.argv[1])
    os.dup2(2, 1)  # whatever a library prints must not be taken for a reply
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the build ignores it, no exit status would be seen.
    try:
        start = _prepare(settings)
    except Error as error:
        start = partial(partial, _refuse, error)
    # CUDA cannot be used after a fork of a process that has started it.
    answer = None if settings["timed"] else start()
    gc.freeze()
    sys.stdout.flush()
    serve_forks()
    loop = RequestLoop()
    with_room_for_frames(partial(loop.serve, answer or start(), "-O0 builds without Inductor"))


def _prepare(settings: WorkerSettings) -> Callable[[], _Answer]:
    """Has the headers compiled beside the import of torch, and gives the function that does that import."""
    target = Target(settings["target"])
    compiler = cxx.compiler_for(target, settings["cuda_includes"])
    shared = prebuilt.folder_for(compiler, Path(settings["temp"]))
    # Not threads, since a worker would inherit the locks that they hold.
    for _ in range(min(settings["jobs"], _MOST_PREBUILDERS)):
        if not os.fork():
            _prebuild(compiler, shared)
    end_with_build()
    return partial(_start, target, compiler, shared, settings["timed"])


def _start(target: Target, compiler: cxx.Compiler, shared: Path, timed: bool) -> _Answer:
    """Sets this process up, and gives the function that answers a request."""
    gc.set_threshold(*SELDOM)
    try:
        from aotc.compiler.backend.generate import Generator

        gc.freeze()
        generator = Generator(target, shared.parent / "tuning.lock" if timed else None)
    except Error as error:
        return partial(_refuse, error)
    # Inductor takes seconds longer over its first graph. A request that meets the same fault reports it.
    with contextlib.suppress(Exception):
        generator.generate(describe(_FIRST_JOB), None, safer=False)
    return lambda request: _answer(request, generator, compiler, shared)


def _refuse(error: Error, request: CompileRequest) -> NoReturn:
    """Answers for a worker that could not be set up, such as one whose torch lacks what aotc patches."""
    raise error


def _answer(
    request: CompileRequest, generator: "Generator", compiler: cxx.Compiler, shared: Path
) -> dict[str, object]:
    job = request["job"]
    if "library" in job:
        reply = _reply(cxx.link_library(compiler, job["library"], Path.cwd()))
        return reply | {"verdict": {"how": NOT_CHECKED, "why": _NO_GRAPH}}
    try:
        generated = generator.generate(job, request["launches"], request["safer"])
    except GluonFailed as error:
        return {"verdict": {"wrong": error.message}, "has_safer": True}
    sources = generated.sources
    if request["dump"]:
        _dump(sources, Path(request["dump"]))
    if not request["link"]:
        return {}
    prebuilt.prepare(compiler, shared, wait=True, packed=sources.calls_packed)
    file = cxx.link(compiler, sources, shared, Path.cwd())
    chosen = {LAUNCHES: generated.launches} if generated.launches else {}
    reply = _reply(file, guards=sources.guards, widens=sources.widens, **chosen)
    reply["has_safer"] = generated.has_safer
    if not request["runnable"]:
        return reply | {"verdict": _check_graph(job, generated)}
    return reply | {"fence": str(shared / cxx.FENCE) if compiler.device == "cpu" else None}


def _prebuild(compiler: cxx.Compiler, shared: Path) -> NoReturn:
    try:
        # The build learns of the server's death only when no process holds its channel.
        os.dup2(2, 0)
        prebuilt.prepare(compiler, shared, wait=False)
    finally:
        os._exit(0)  # The first job tries again, and reports any failure.


def _dump(sources: cxx.Sources, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sources.code)
    except OSError as error:
        raise Error(
            f"{path} cannot be written: {error.strerror}", "name another folder with --dump"
        ) from error


def _check_graph(job: dict[str, Any], generated: "Generated") -> dict[str, str]:
    """The verdict on the graph that a job's code was made from."""
    from aotc.compiler.check import graphs, trials

    if "piece" not in job:
        return {"how": NOT_CHECKED, "why": _NO_GRAPH}
    piece = read_piece(job)
    try:
        graphs.check_graph(piece, job["sizes"], generated.sources.guards, generated.graph, generated.shapes)
    except graphs.NotRunnable as error:
        return {"how": NOT_CHECKED, "why": str(error)}
    except (trials.Wrong, trials.NoValidInputs) as error:
        return {"wrong": str(error)}
    return {"how": GRAPH}


def _reply(file: Path, **info: object) -> dict[str, object]:
    # The check reads it while the next job links, to the same name.
    kept = file.rename(file.with_name(f"{uuid.uuid4().hex}.so"))
    return {"file": str(kept), "info": {**info, "requires": cxx.requirements(kept)}}


if __name__ == "__main__":
    main()
