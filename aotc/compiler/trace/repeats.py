"""Traces only the first of a model's equal layers, and copies its steps for the others.

In the trace, each of those layers calls the operator `mark` on its arguments and on its results. Between the
two, the first runs its own code, and the others only make empty tensors.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from aotc.compiler.graph import Graph
from aotc.compiler.trace.convert import convert
from aotc.compiler.trace.dynamo import export
from aotc.compiler.trace.equal_layers import EqualLayers, Result, find_equal_layers, integers_in, tensors_in
from aotc.compiler.trace.errors import TraceError
from aotc.ir.plan import Arg, Op, Ref, Step, leaves, map_args, tensors_read, writes
from aotc.ops.library import define

_MARK = "aotc.mark.default"
_ROOT = "root."


@dataclass(frozen=True)
class _Span:
    """The places of one layer's two marks among a graph's steps, and the arguments and results they name."""

    start: int
    stop: int
    inputs: list[str]
    outputs: list[str]
    integers: Arg


def trace_layers(call: nn.Module, inputs: dict[str, Tensor]) -> tuple[Graph, list[CodeType]]:
    """The graph of `call`, which runs `call.root`, for any first dimension of its inputs, and its code."""
    example = tuple(inputs.values())

    def trace() -> tuple[Graph, list[CodeType]]:
        exported = export(call, example, [[0]] * len(example))
        return convert(exported.program, tuple(inputs), torch.device("cpu"), _ROOT), exported.code

    if groups := find_equal_layers(call, example):
        # A whole trace gives the same graph more slowly, or else the error that is the model's own.
        with contextlib.suppress(TraceError):
            with _marking(call, groups):
                graph, code = trace()
            _copy_layers(graph, call.get_submodule("root"), groups)
            return graph, code
    return trace()


@contextlib.contextmanager
def _marking(call: nn.Module, groups: Sequence[EqualLayers]) -> Iterator[None]:
    define("mark(Tensor[] tensors, str layer, SymInt[] integers) -> ()", lambda *args: None)
    with contextlib.ExitStack() as undo:
        for group in groups:
            for path in group.paths:
                layer = call.get_submodule(path)
                undo.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = _marked(type(layer), path, path == group.paths[0], group.result)
        yield


def _marked(cls: type[nn.Module], path: str, is_first: bool, form: Result) -> type[nn.Module]:
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        inputs = tensors_in((args, kwargs))
        torch.ops.aotc.mark(inputs, path, integers_in((args, kwargs)))
        result = cls.forward(self, *args, **kwargs) if is_first else _empty(form, inputs)
        torch.ops.aotc.mark(tensors_in(result), path, [])
        return result

    return type(cls.__name__, (cls,), {"forward": forward})


def _empty(form: Result, inputs: Sequence[Tensor]) -> object:
    if isinstance(form, tuple):
        return tuple([_empty(item, inputs) for item in form])
    return None if form is None else torch.empty_like(inputs[form])


def _copy_layers(graph: Graph, root: nn.Module, groups: Sequence[EqualLayers]) -> None:
    """Puts each layer's steps in place of its marks and what lies between them."""
    spans = _spans(graph)
    firsts = {path: group.paths[0] for group in groups for path in group.paths}
    if spans.keys() != firsts.keys():
        raise TraceError("its trace and its eager run call different layers")
    steps: list[Step] = []
    done = 0
    for path, span in spans.items():
        first = spans[firsts[path]]
        body = [step for step in graph.steps[first.start + 1 : first.stop] if isinstance(step, Op)]
        if span is not first:
            copier = _Copier(graph, root, firsts[path].removeprefix(_ROOT), path.removeprefix(_ROOT))
            body = copier.copy(body, first, span)
        steps += [*graph.steps[done : span.start], *body]
        done = span.stop + 1
    graph.steps = [*steps, *graph.steps[done:]]


def _spans(graph: Graph) -> dict[str, _Span]:
    marks: list[tuple[int, Any]] = [
        (place, step) for place, step in enumerate(graph.steps) if isinstance(step, Op) and step.op == _MARK
    ]
    spans = {}
    for (start, opening), (stop, closing) in zip(marks[::2], marks[1::2], strict=True):
        path = opening.args[1]
        if path != closing.args[1] or path in spans:
            raise TraceError(f"{path} runs twice, or runs another layer")
        spans[path] = _Span(start, stop, _marked_tensors(opening), _marked_tensors(closing), opening.args[2])
    return spans


def _marked_tensors(mark: Op) -> list[str]:
    return [leaf.name for leaf in leaves(mark.args) if isinstance(leaf, Ref)]


class _Copier:
    """Makes the steps of the layer at `path` from those of the equal layer at `first`."""

    def __init__(self, graph: Graph, root: nn.Module, first: str, path: str) -> None:
        self._graph, self._root, self._first, self._path = graph, root, first, path
        self._names: dict[str, str] = {}

    def copy(self, body: Sequence[Op], first: _Span, span: _Span) -> list[Op]:
        graph, names = self._graph, self._names
        if (len(first.inputs), len(first.outputs)) != (len(span.inputs), len(span.outputs)):
            raise self._unlike()
        # The eager run compared these at one size, and the trace does so for all sizes.
        if first.integers != span.integers:
            raise self._unlike()
        for old, new in zip([*first.inputs, *first.outputs], [*span.inputs, *span.outputs], strict=True):
            alike = graph.types[old] == graph.types[new] and graph.orders.get(old) == graph.orders.get(new)
            if not alike or names.setdefault(old, new) != new:
                raise self._unlike()
        if not {name for op in body for name in writes(op)}.issuperset(first.outputs):
            raise self._unlike()
        return [self._op(op) for op in body]

    def _op(self, op: Op) -> Op:
        graph, names = self._graph, self._names
        for name in tensors_read(op):
            if name not in names:
                names[name] = self._weight(name)
        for name in writes(op):
            # A number that is read from data has one symbol in the trace, with that layer's guards.
            if name not in graph.types:
                raise self._unlike()
            self._declare(name, names.setdefault(name, f"{name}:{self._path}"))
        out = tuple(name and names[name] for name in op.out)
        return replace(map_args(op, self._arg), out=out, module=self._moved(op.module))

    def _arg(self, arg: Arg) -> Arg:
        return Ref(self._names[arg.name]) if isinstance(arg, Ref) else arg

    def _weight(self, key: str) -> str:
        graph = self._graph
        if key not in graph.weights:
            raise self._unlike()
        weight = graph.weights[key]
        name = self._moved(weight.name)
        graph.weights[f"@{name}"] = replace(weight, name=name, sources=(name,) if weight.sources else ())
        if weight.stored and name != weight.name:
            graph.constants[name] = operator.attrgetter(name)(self._root)
        self._declare(key, f"@{name}")
        return f"@{name}"

    def _declare(self, old: str, new: str) -> None:
        graph = self._graph
        graph.types[new] = graph.types[old]
        if old in graph.orders:
            graph.orders[new] = graph.orders[old]
        if old in graph.bases:
            graph.bases[new] = self._names[graph.bases[old]]

    def _moved(self, name: str) -> str:
        is_inside = f"{name}.".startswith(f"{self._first}.")
        return self._path + name.removeprefix(self._first) if is_inside else name

    def _unlike(self) -> TraceError:
        return TraceError(f"the trace of {self._first} does not serve {self._path}")
