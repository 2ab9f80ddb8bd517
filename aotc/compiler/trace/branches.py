"""Traces each outcome of the branches on data, and merges the traces into one graph.

Dynamo stops at an `if` whose condition it cannot know. Here its jump handlers are wrapped, so that it takes a
given side and leaves a marker in the graph. This file uses Dynamo's private API.
"""

import contextlib
import dis
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_bool

from aotc.compiler.graph import Graph
from aotc.compiler.trace.compat.scalars import spelling
from aotc.compiler.trace.dynamo import TraceError
from aotc.ir.plan import Branch, Op, Step, Sym
from aotc.ops.library import BRANCH, define

T = TypeVar("T")
MAX_PATHS = 16
_TOO_MANY = f"its branches on data make more than {MAX_PATHS} paths"


def each_path(trace: Callable[[], T]) -> list[T]:
    """The result of `trace` for every way through the branches on data that it meets."""
    define("branch(SymBool condition, bool taken) -> ()", lambda condition, taken: None)
    torch.fx.node.has_side_effect(torch.ops.aotc.branch.default)
    waiting: list[list[bool]] = [[]]
    results = []
    while waiting:
        given, taken = waiting.pop(), dict[str, bool]()
        try:
            with _deciding(given, taken):
                results.append(trace())
        except TraceError:
            if len(taken) < MAX_PATHS:
                raise
        outcomes = list(taken.values())
        waiting += [[*outcomes[:index], False] for index in range(len(given), len(outcomes))]
        if len(results) + len(waiting) > MAX_PATHS or len(taken) >= MAX_PATHS:
            raise TraceError(_TOO_MANY)
    return results


def merge_paths(graphs: Sequence[Graph]) -> Graph:
    """One graph that branches where these, which agree up to each marker, go different ways."""
    merged = graphs[0].copy()
    for graph in graphs[1:]:
        for table in ("types", "weights", "bases", "constants", "orders"):
            getattr(merged, table).update(getattr(graph, table))
    guards = tuple(dict.fromkeys(guard for graph in graphs for guard in graph.guards))
    return replace(merged, steps=list(_tree([graph.steps for graph in graphs])), guards=guards)


def _tree(paths: list[list[Step]]) -> tuple[Step, ...]:
    marks = [
        next((i for i, s in enumerate(path) if isinstance(s, Op) and s.op == BRANCH), None) for path in paths
    ]
    if marks == [None]:
        return tuple(paths[0])
    if None in marks:
        raise TraceError("its branches on data differ from one trace to the next")
    heads = [path[:mark] for path, mark in zip(paths, marks, strict=True)]
    # What one side assumes of a value is asserted where the value is read. It belongs on that side alone.
    shared = [s for s in heads[0] if not _is_assertion(s) or all(s in head for head in heads)]
    sides: dict[Any, list[list[Step]]] = {True: [], False: []}
    for path, head in zip(paths, heads, strict=True):
        own = [step for step in head if _is_assertion(step) and step not in shared]
        if [s for s in head if not _is_assertion(s)] != [s for s in shared if not _is_assertion(s)]:
            raise TraceError("the two sides of a branch on data assume different things of what precedes it")
        marker: Any = path[len(head)]
        sides[marker.args[1]].append([*own, *path[len(head) + 1 :]])
    condition = marker.args[0].expr if isinstance(marker.args[0], Sym) else marker.args[0]
    return (*shared, Branch(condition, _tree(sides[True]), _tree(sides[False])))


def _is_assertion(step: Step) -> bool:
    return isinstance(step, Op) and step.op == "aten._assert_scalar.default"


@contextlib.contextmanager
def _deciding(given: list[bool], taken: dict[str, bool]) -> Iterator[None]:
    """Takes the `given` sides, then the true ones, and notes each in `taken` by its condition."""

    def decide(tx: Any, value: Any) -> Any:
        if isinstance(value, TensorVariable):
            value = value.call_method(tx, "item", [], {})
        if not isinstance(value, SymNodeVariable):
            return value
        if not isinstance(value.sym_num, torch.SymBool):
            differs = tx.output.create_proxy("call_function", operator.ne, (value.as_proxy(), 0), {})
            return decide(tx, SymNodeVariable.create(tx, differs))
        with contextlib.suppress(GuardOnDataDependentSymNode):
            return ConstantVariable.create(guard_bool(value.sym_num))
        condition = spelling(value.as_proxy().node)
        if condition not in taken:
            if len(taken) >= MAX_PATHS:
                raise TraceError(_TOO_MANY)  # A loop that ends on data would never end here.
            taken[condition] = given[len(taken)] if len(taken) < len(given) else True
            marked = (value.as_proxy(), taken[condition])
            tx.output.create_proxy("call_function", torch.ops.aotc.branch.default, marked, {})
        return ConstantVariable.create(taken[condition])

    def wrapped(handler: Any, keeps_value: bool) -> Any:
        def jump(tx: Any, instruction: Any) -> Any:
            value = tx.stack[-1].realize()
            # `a or b` gives `a` itself, so only a bool can be replaced by its truth there.
            is_bool = isinstance(getattr(value, "sym_num", None), torch.SymBool)
            is_assert = tx.instructions[tx.instruction_pointer].opname == "LOAD_ASSERTION_ERROR"
            if (is_bool or not keeps_value) and not is_assert:
                tx.stack[-1] = decide(tx, value)
            elif is_bool and "IF_TRUE" in instruction.opname and not value.sym_num.node.has_hint():
                # An export drops the check of a value that nothing else uses.
                check = (value.as_proxy(), f"the assert at line {instruction.positions.lineno} failed")
                tx.output.create_proxy("call_function", torch.ops.aten._assert_scalar.default, check, {})
            return handler(tx, instruction)

        return jump

    translators = (symbolic_convert.InstructionTranslator, symbolic_convert.InliningInstructionTranslator)
    jumps = {code: name for name, code in dis.opmap.items() if "IF_TRUE" in name or "IF_FALSE" in name}
    originals = [(t.dispatch_table, code, t.dispatch_table[code]) for t in translators for code in jumps]
    for table, code, handler in originals:
        table[code] = wrapped(handler, jumps[code].endswith("_OR_POP"))
    try:
        yield
    finally:
        for table, code, handler in originals:
            table[code] = handler
