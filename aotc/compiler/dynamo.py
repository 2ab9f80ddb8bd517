"""Traces with Dynamo, and keeps what it learned that `torch.export` leaves out.

This and `convert` hold the tracer's calls into private torch APIs.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._subclasses.fake_tensor import FakeTensorMode

from aotc.bundle.errors import BuildError


class TraceError(BuildError):
    """Code that could not be traced. `where` is the file and line, if they are known."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(f"{where}: {reason}" if where else reason)
        self.reason, self.where = reason, where


@dataclass
class Export:
    """An exported program, with the code objects that it ran and Dynamo's guards on what they read."""

    program: Any = None
    code: list[Any] = field(default_factory=list)
    guards: list[Any] = field(default_factory=list)


def export(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], dynamic: Sequence[Sequence[int]]
) -> Export:
    """Traces `module(*tensors)`. `dynamic` lists, for each tensor, the dimensions that may vary."""
    shapes = torch.export.ShapesCollection()
    for tensor, dims in zip(tensors, dynamic, strict=True):
        shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
    result = Export()
    try:
        with torch.no_grad(), _watching(result), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result.program = torch.export.export(module, tuple(tensors), dynamic_shapes=shapes, strict=True)
    except Exception as error:
        raise _trace_error(error) from error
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
def _watching(result: Export) -> Iterator[None]:
    compile_subgraph = OutputGraph.compile_subgraph

    def watched(graph: Any, *args: Any, **kwargs: Any) -> Any:
        result.code = list(graph.tracing_context.traced_code)
        result.guards = list(graph.guards)
        return compile_subgraph(graph, *args, **kwargs)

    with mock.patch.object(OutputGraph, "compile_subgraph", watched):
        yield


def _trace_error(error: Exception) -> TraceError:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    explanation = next((line for line in lines if line.startswith("Explanation:")), lines[0])
    frames = getattr(error, "real_stack", None)
    where = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return TraceError(explanation.removeprefix("Explanation:").strip()[:300].rstrip("."), where)
