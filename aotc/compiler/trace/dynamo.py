# mypy: ignore-errors
"""Traces with Dynamo, and keeps what it learned that `torch.export` leaves out.

This, `watching` and `convert` hold the tracer's calls into private torch APIs.
"""

import contextlib
import io
import logging
import numbers
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.guards import GuardBuilder, PyExprCSEPass
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DebuggingVariable
from torch._subclasses.fake_tensor import FakeTensorMode

from aotc.errors import BuildError

_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/")
# transformers, and the `kernels` package that it uses if present, keep state in globals and put it back.
_RESTORED_GLOBALS = ("G['__import_transformers", "G['__import_kernels_dot__internals")
_MODEL_ERRORS = ("Observed exception", "Assertion failed on symbolic", "Data-dependent assertion failed")


class TraceError(BuildError):
    """Code that could not be traced. `where` is the file and line, if they are known.

    `is_model_error` says that the code would have raised if it had been run, so the tracer is not the cause.
    """

    def __init__(self, reason: str, where: str = "", is_model_error: bool = False) -> None:
        super().__init__(f"{where}: {reason}" if where else reason)
        self.reason, self.where, self.is_model_error = reason, where, is_model_error


@dataclass
class Export:
    """An exported program, with the code objects that it ran and, of a user's module, what they read."""

    program: Any = None
    code: list[Any] = field(default_factory=list)
    facts: set[str] = field(default_factory=set)
    effects: list[str] = field(default_factory=list)


def export(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Sequence[int]]
) -> Export:
    """Traces `module(*tensors)`. `dynamic` lists, for each tensor, the dimensions that may vary."""
    shapes = torch.export.ShapesCollection()
    for tensor, dims in zip(tensors, dynamic, strict=True):
        shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
    result = Export()
    try:
        with torch.no_grad(), quietly(), _keeping_values(), _plain_guards(), _watching(result):
            result.program = torch.export.export(module, tuple(tensors), dynamic_shapes=shapes, strict=True)
    except Exception as error:
        raise _trace_error(error) from error
    if result.effects:
        raise TraceError(result.effects[0])
    return result


def fake_parameters(module: torch.nn.Module) -> None:
    """Replaces each parameter by a fake CPU tensor, which has a shape and no memory. Ties are kept."""
    fakes: dict[torch.Tensor, torch.nn.Parameter] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for child in module.modules():
            parameters: Mapping[str, Any] = child._parameters
            for name, old in list(parameters.items()):
                if old is not None:
                    if old not in fakes:
                        fakes[old] = torch.nn.Parameter(torch.empty(old.shape, dtype=old.dtype), False)
                    child._parameters[name] = fakes[old]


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


@contextlib.contextmanager
def _keeping_values() -> Iterator[None]:
    """An export loses the value of `weight.data`, and of a NumPy scalar such as `self.scale = np.sqrt(8)`."""
    wrap = VariableBuilder._wrap

    def wrapped(builder: Any, value: Any) -> Any:
        if type(value).__module__ != "numpy" or not isinstance(value, numbers.Real):
            return wrap(builder, value)
        builder.install_guards(GuardBuilder.ID_MATCH)
        return ConstantVariable.create(int(value) if isinstance(value, numbers.Integral) else float(value))

    def data(tensor: Any, tx: Any) -> Any:
        return tensor.call_method(tx, "detach", [], {})

    with (
        mock.patch.object(VariableBuilder, "_wrap", wrapped),
        mock.patch.object(TensorVariable, "method_attr_data", data),
    ):
        yield


@contextlib.contextmanager
def _plain_guards() -> Iterator[None]:
    """Dynamo spends an eighth of a trace on making its guards quick to check, and they are checked once."""
    with (
        mock.patch.object(PyExprCSEPass, "count", lambda self, expressions: None),
        mock.patch.object(PyExprCSEPass, "replace", lambda self, expression: ([], expression)),
    ):
        yield


@contextlib.contextmanager
def _watching(result: Export) -> Iterator[None]:
    compile_subgraph, log = OutputGraph.compile_subgraph, DebuggingVariable.call_function

    def watched(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result.code = list(graph.tracing_context.traced_code)
        result.effects += list(_dropped_effects(graph))
        return compile_subgraph(graph, *args, **kwargs)

    def logged(variable: Any, *args: Any) -> Any:
        result.effects += ["it calls print"] * (variable.value is print)
        return log(variable, *args)

    with (
        mock.patch.object(OutputGraph, "compile_subgraph", watched),
        mock.patch.object(DebuggingVariable, "call_function", logged),
    ):
        yield


def _dropped_effects(graph: Any) -> Iterator[str]:
    """What the code does besides computing its result. An export drops all that, with at most a warning."""
    if graph.random_calls:
        yield "it calls Python's random"
    for variable in graph.side_effects._get_modified_vars():
        name = variable.source.name if variable.source else ""
        if not name or name.startswith(_RESTORED_GLOBALS) or name.endswith("_buffers_set"):
            continue
        # A new tensor that is named after its origin, as `self.weight.T` is.
        if variable.is_tensor() and variable not in graph.side_effects.store_attr_mutations:
            continue
        if name.endswith("._buffers") and _same_tensors(variable):
            continue
        changed = list(graph.side_effects.store_attr_mutations.get(variable, ()))
        words = re.findall(r"\w+", name)
        what = "a buffer" if name.endswith("._buffers") else (changed or words)[-1]
        yield f"it changes Python state ({what})"


def _same_tensors(buffers: Any) -> bool:
    """Whether each buffer is still the same tensor, as it is after `self.total += x`."""

    def fakes(items: Any) -> list[int]:
        return [id(v.as_proxy().node.meta["example_value"]) if v.is_tensor() else 0 for v in items.values()]

    return fakes(buffers.items) == fakes(buffers.original_items)


def _trace_error(error: Exception) -> TraceError:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    explanation = next((line for line in lines if line.startswith("Explanation: ")), lines[0])
    frames = [f for f in getattr(error, "real_stack", None) or () if not f.filename.startswith(_LIBRARIES)]
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    reason = re.sub(r" at 0x[0-9a-f]+", "", explanation.removeprefix("Explanation:").strip())[:300].rstrip(
        "."
    )
    fails_eagerly = isinstance(error, TorchRuntimeError | AssertionError) or lines[0].startswith(
        _MODEL_ERRORS
    )
    return TraceError(reason, where, fails_eagerly)
