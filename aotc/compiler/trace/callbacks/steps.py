"""Turns the operators that stand-ins leave in a trace into the steps that call back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from aotc.compiler.graph import Graph
from aotc.ir.expr import symbols
from aotc.ir.plan import (
    Arg,
    Branch,
    Const,
    Cut,
    Op,
    Step,
    Sym,
    Tree,
    symbols_read,
    tensors_read,
    walk,
    writes,
)
from aotc.modules.containers import literal
from aotc.ops.library import CALLBACK, MEMBER, define

CALLS_CACHE, CALLS_ATTENTION = Cut("calls the KV cache"), Cut("calls the attention function of transformers")
_TENSORS, _NUMBER = "aotc.tensors_called_back.default", "aotc.number_called_back.default"
_SIZE, _ASSERT = "aten.sym_size.int", "aten._assert_scalar.default"


def define_operators() -> None:
    """Defines the operators that stand-ins call. With `grows`, the results have an unknown length."""

    def tensors(given: object, number: int, like: list[torch.Tensor], grows: bool) -> list[torch.Tensor]:
        length = torch.library.get_ctx().new_dynamic_size() if grows else None
        return [t.new_empty((*t.shape[:-2], length, t.shape[-1]) if grows else t.shape) for t in like]

    define("tensors_called_back(Tensor[] given, int number, Tensor[] like, bool grows) -> Tensor[]", tensors)
    define(
        "number_called_back(Tensor[] given, int number) -> SymInt",
        lambda given, number: torch.library.get_ctx().new_dynamic_size(),
    )
    for operator in (torch.ops.aotc.tensors_called_back, torch.ops.aotc.number_called_back):
        torch.fx.node.has_side_effect(operator.default)


def write_callbacks(graph: Graph, calls: Mapping[int, Sequence[Any]]) -> None:
    """Edits `graph`, given the name, arguments and keywords that each callback was noted with."""
    graph.steps = _Writer(graph, calls).written(graph.steps)


class _Writer:
    def __init__(self, graph: Graph, calls: Mapping[int, Sequence[Any]]) -> None:
        self._graph, self._calls = graph, calls
        ops = [op for op in graph.ops() if op.op in (_TENSORS, _NUMBER)]
        results = {name for op in ops for name in writes(op)}
        sizes = [op for op in graph.ops() if op.op == _SIZE and tensors_read(op)[0] in results]
        self._numbers = {*results, *[writes(op)[0] for op in sizes]}
        given = symbols(*[size for type in graph.inputs.values() for size in type.shape])
        self._bounds = {*[("ge", n, 0) for n in self._numbers], *[("ge", n, 2) for n in given]}
        # A result that is only handed to another callback may be anything.
        steps = [step for step in walk(tuple(graph.steps)) if step not in ops and step not in sizes]
        self._read = {name for step in steps for name in tensors_read(step)}
        self._sizes = {
            *[name for step in steps if not self._is_bound(step) for name in symbols_read(step)],
            *symbols(*[size for name in self._read for size in graph.shape(name)]),
        }
        self._unread = [op for op in sizes if writes(op)[0] not in self._sizes]
        self._read |= {tensors_read(op)[0] for op in sizes if op not in self._unread}

    def written(self, steps: Sequence[Step]) -> list[Step]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                step = Branch(step.condition, *[tuple(self.written(s)) for s in (step.then, step.otherwise)])
            elif isinstance(step, Op) and step.op in (_TENSORS, _NUMBER):
                step = self._callback(step, result)
            if step not in self._unread and not self._is_bound(step):
                result.append(step)
        return result

    def _is_bound(self, step: Step) -> bool:
        """Whether this is an export's check that a length is not negative, or is as long as any input is.

        Dynamo takes an input's size to be at least 2, and the graph may have been found right for 1 too.
        """
        if not isinstance(step, Op) or step.op != _ASSERT or not isinstance(step.args[0], Sym):
            return False
        return step.args[0].expr in self._bounds

    def _callback(self, op: Any, steps: list[Step]) -> Op:
        name, args, kwargs = self._calls[op.args[1]]
        cut = CALLS_ATTENTION if name == "attention" else CALLS_CACHE

        def arg(written: Any) -> Any:
            kind, content, *keys = written
            if kind == "member":
                member = f"{writes(op)[0]}m{len(steps)}"
                steps.append(Op(MEMBER, (content,), (member,), module=op.module, cut=cut))
                return Sym(member)
            if kind == "tensor":
                return op.args[0][content]
            if kind == "argument":
                return Const("argument", content)
            return Tree(kind, tuple(map(arg, content)), *keys) if keys else literal(content)

        is_read = op.op == _TENSORS and self._read.intersection(writes(op))
        expected = tuple(self._type(each, op.args[3]) for each in writes(op)) if is_read else ()
        positional, named = arg(args), arg(kwargs)
        keywords = dict(zip(named.keys, named.items, strict=True))
        return replace(
            op, op=CALLBACK, args=(name, expected, *positional.items), kwargs=keywords, unpack=True, cut=cut
        )

    def _type(self, name: str, grows: bool) -> tuple[Arg, ...]:
        type = self._graph.types[name]
        sizes: list[Arg] = [size if isinstance(size, int) else Sym(size) for size in type.shape]
        # The trace may have found the length to be that of a mask, say.
        if grows and type.shape[-2] in self._numbers and self._is_read_from(name):
            sizes[-2] = None
        return (Const("dtype", type.dtype), *sizes)

    def _is_read_from(self, name: str) -> bool:
        """Whether the length of a result is a number that is read from the results of the same callback."""
        graph = self._graph
        (maker,) = {op.out for op in graph.ops() if name in op.out}
        reader = next(op for op in graph.ops() if graph.shape(name)[-2] in op.out)
        return reader.op == _SIZE and tensors_read(reader)[0] in maker
