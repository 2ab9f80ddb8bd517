"""Turns the operators that stand-ins leave in a trace into the steps that call back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from aotc.compiler.graph import Graph
from aotc.ir.expr import Expr, symbols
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
        length: Any = torch.library.get_ctx().new_dynamic_size() if grows else None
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
    # Dynamo takes an input's size to be at least 2, and says so of a length that it finds equal to one.
    given = symbols(*[size for type in graph.inputs.values() for size in type.shape])
    graph.steps = _written(graph, graph.steps, calls, {("ge", name, 2) for name in given})


def _written(
    graph: Graph, steps: Sequence[Step], calls: Mapping[int, Sequence[Any]], bounds: set[Expr]
) -> list[Step]:
    """The steps of one path, as two may use one name for two numbers. Drops the checks of `bounds`."""
    result: list[Step] = []
    waiting, bounds = list(steps), set(bounds)
    while waiting:
        step = waiting.pop(0)
        if isinstance(step, Branch):
            sides = [tuple(_written(graph, side, calls, bounds)) for side in (step.then, step.otherwise)]
            step = Branch(step.condition, *sides)
        elif isinstance(step, Op) and step.op in (_TENSORS, _NUMBER):
            # A length that is not known is read in the very next step.
            after = waiting[0]
            reads = isinstance(after, Op) and after.op == _SIZE and tensors_read(after)[0] in step.out
            length = writes(after)[0] if reads else None
            bounds |= {("ge", name, 0) for name in (*writes(step), length) if name}
            later = [each for each in walk(tuple(waiting[reads:])) if not _checks(each, bounds)]
            is_read = step.op == _TENSORS and _is_read(graph, step, length, later)
            expected = tuple(_type(graph, name, length) for name in writes(step)) if is_read else ()
            del waiting[: reads and not is_read]
            step = _callback(step, calls[step.args[1]], expected, result)  # type: ignore[index]
        if not _checks(step, bounds):
            result.append(step)
    return result


def _checks(step: Step, bounds: set[Expr]) -> bool:
    condition = step.args[0] if isinstance(step, Op) and step.op == _ASSERT else None
    return isinstance(condition, Sym) and condition.expr in bounds


def _is_read(graph: Graph, op: Op, length: str | None, later: Sequence[Step]) -> bool:
    """Whether a result matters to more than other callbacks, which may be given anything."""
    ours = [step for step in later if not isinstance(step, Op) or step.op not in (_TENSORS, _NUMBER)]
    tensors = {name for step in ours for name in tensors_read(step)}
    return bool(tensors.intersection(op.out)) or any(length in symbols_read(step) for step in ours)


def _type(graph: Graph, name: str, length: str | None) -> tuple[Arg, ...]:
    type = graph.types[name]
    sizes = [None if size == length else size if isinstance(size, int) else Sym(size) for size in type.shape]
    return (Const("dtype", type.dtype), *sizes)


def _callback(op: Any, call: Sequence[Any], expected: Arg, steps: list[Step]) -> Op:
    """The step for one of the operators. Those that look up a layer's members are added to `steps`."""
    name, args, kwargs = call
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

    positional, named = arg(args), arg(kwargs)
    keywords = dict(zip(named.keys, named.items, strict=True))
    return replace(
        op, op=CALLBACK, args=(name, expected, *positional.items), kwargs=keywords, unpack=True, cut=cut
    )
