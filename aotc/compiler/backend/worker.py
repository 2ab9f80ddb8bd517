"""The worker process: reads jobs from its standard input and compiles each to a shared object."""

import contextlib
import gc
import json
import sys
import threading
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from aotc.cache.checks import GRAPH, NOT_CHECKED
from aotc.compiler.backend import cxx, prebuilt
from aotc.compiler.backend.compat.gluon import GluonFailed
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
from aotc.platform.file_lock import locked
from aotc.platform.target import Target

if TYPE_CHECKING:
    from aotc.compiler.backend.generate import Generated, Generator

_NO_GRAPH = "it is a hand-written kernel, which has no graph"
_SOFTMAX = Op("aten.softmax.int", (Ref("x0"), 1), ("v0",))
_FIRST_JOB = PieceJob(Piece({"x0": TensorType((8, 64), "float32")}, (_SOFTMAX,), ("v0",)), {}, "")


def main() -> None:
    """Answers requests until the parent closes the pipe or dies."""
    loop = RequestLoop()
    try:
        answer = _start(json.loads(sys.argv[1]), loop)
    except Error as error:
        answer = partial(_refuse, error)
    loop.serve(answer, "-O0 builds without Inductor")


def _start(settings: WorkerSettings, loop: RequestLoop) -> Callable[[CompileRequest], dict[str, object]]:
    """Sets this process up, and gives the function that answers a request."""
    target = Target(settings["target"])
    compiler = cxx.compiler_for(target, settings["cuda_includes"])
    shared = prebuilt.folder_for(compiler, Path(settings["temp"]))
    threading.Thread(target=_prebuild, args=(compiler, shared), daemon=True).start()

    with locked(Path(settings["turn"])):
        # Imported only now, so that the threads above run during the seconds that it takes.
        gc.set_threshold(*SELDOM)
        from aotc.compiler.backend.generate import Generator

        gc.freeze()
        generator = Generator(target, shared.parent / "tuning.lock" if settings["timed"] else None)
        if target.device == "cuda":
            # Inductor and Triton take seconds longer over their first kernel.
            loop.rehearse(lambda: generator.generate(describe(_FIRST_JOB), None, safer=False))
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
