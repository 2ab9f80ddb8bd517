"""Traces with strict `torch.export`, and says why code did not trace."""

import contextlib
import contextvars
import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from aotc.compiler.trace.compat.exporting import exporting, fails_eagerly
from aotc.compiler.trace.errors import Refusal, TraceError

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")
_GRAD = contextvars.ContextVar("aotc_traces_with_gradients", default=False)


@dataclass
class Export:
    """An exported program, with the code objects that it ran and, of a user's module, what they read."""

    program: torch.export.ExportedProgram
    code: list[CodeType]
    facts: set[str] = field(default_factory=set)


def export(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Sequence[int]]
) -> Export:
    """Traces `module(*tensors)`. `dynamic` lists, for each tensor, the dimensions that may vary."""
    shapes: Any = torch.export.ShapesCollection()  # which the annotation of `export` leaves out
    for tensor, dims in zip(tensors, dynamic, strict=True):
        shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
    with exporting() as notes:
        try:
            with torch.set_grad_enabled(_GRAD.get()), quietly():
                program = torch.export.export(module, tuple(tensors), dynamic_shapes=shapes, strict=True)
        except Exception as error:
            raise _trace_error(error) from error
    if notes.effects:
        raise Refusal(notes.effects[0])
    # Dynamo runs such a function to its end at once, and gives its result in place of a coroutine.
    if waits := next((code for code in notes.code if code.co_flags & inspect.CO_COROUTINE), None):
        raise Refusal(f"{waits.co_name} is an async function")
    return Export(program, notes.code)


@contextlib.contextmanager
def with_gradients(enabled: bool) -> Iterator[None]:
    """Sets the grad mode that the exports inside trace in, which is otherwise off."""
    token = _GRAD.set(enabled)
    try:
        yield
    finally:
        _GRAD.reset(token)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the tracebacks and graphs that torch prints when code does not trace. The error says enough."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _trace_error(error: Exception) -> TraceError:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    explanation = next((line for line in lines if line.startswith("Explanation: ")), lines[0])
    frames = [f for f in getattr(error, "real_stack", None) or () if not f.filename.startswith(_LIBRARIES)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    reason = re.sub(r" at 0x[0-9a-f]+", "", explanation.removeprefix("Explanation:").strip())
    # Dynamo wraps what a listener raises in an error of its own.
    kind = Refusal if any(isinstance(each, Refusal) for each in (error, error.__context__)) else TraceError
    return kind(reason[:300].rstrip("."), where, fails_eagerly(error))
