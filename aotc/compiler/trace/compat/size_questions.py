"""Notes what traced code itself asks of its sizes, apart from what torch's operators ask to find a layout.

Dynamo takes every dynamic size to be at least 2, and keeps no guard for a question that this settles.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch._dynamo.variables import BaseListVariable, BuiltinVariable, ConstantVariable, SymNodeVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from aotc.compat.patches import Patch, around, patched, value
from aotc.compiler.symbolic import from_sympy
from aotc.compiler.trace.compat.container_questions import class_of
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.ir.expr import Expr, symbols

# Each answer as a true statement, with the environment of its symbols.
Answers: TypeAlias = dict[tuple[ShapeEnv, sympy.Basic], None]
# These only hand a question on.
_PLUMBING = (
    "torch",
    "torch.fx.experimental.sym_node",
    "torch.fx.experimental.symbolic_shapes",
    Patch.__module__,
    __name__,
)
# Those of torch's private modules that act for the traced code, and those of the others that do not.
_FOR_THE_CODE = ("torch._dynamo.", "torch._tensor")
_FOR_OPERATORS = ("torch._", "torch.fx.", "torch.utils.", "torch.export.")
# Each gives a plain bool back as it is, or negated.
_SOFT_QUESTIONS = (
    symbolic_shapes.guard_or_false,
    symbolic_shapes.guard_or_true,
    symbolic_shapes.statically_known_false,
    symbolic_shapes.statically_known_true,
)


@contextlib.contextmanager
def size_questions() -> Iterator[Answers]:
    """Collects the answers that the code of any trace inside is given."""
    answers: Answers = {}
    with patched(_PATCHES, answers), patched(PLAIN_DIVISION):
        yield answers


def conditions(answers: Answers, shape_env: ShapeEnv, names: Mapping[sympy.Basic, str]) -> tuple[Expr, ...]:
    """The answers in one trace that do not hold for every size from 1 up. `names` are those of its sizes.

    Where the trace made two sizes one because the code found them equal, there is a condition `s == s`.
    """
    found: list[Expr] = []
    for answer in (answer for owner, answer in answers if owner is shape_env):
        ranges = dict.fromkeys(answer.free_symbols, ValueRanges(1, int_oo))
        now = {symbol: shape_env.replace(symbol) for symbol in answer.free_symbols}
        used = {symbol for size in now.values() for symbol in size.free_symbols}
        if not used <= names.keys():
            # It is about data too, so it is known to hold only for the sizes that the trace assumed.
            found += [("ge", names[symbol], 2) for symbol in names if symbol in used]
        elif bound_sympy(answer, ranges).lower is not sympy.true:
            found.append(from_sympy(answer, {symbol: from_sympy(now[symbol], names) for symbol in now}))
    return tuple(condition for condition in dict.fromkeys(found) if symbols(condition))


def result_shapes(
    op: Callable[..., Any], arguments: Callable[[], tuple[Sequence[Any], Mapping[str, Any]]]
) -> list[list[int | None] | None]:
    """The shape of each result of an operator on blank tensors, with `None` for a size that data decides."""
    with FakeTensorMode(shape_env=ShapeEnv()), torch.no_grad():
        args, kwargs = arguments()
        results = op(*args, **kwargs)
    return [
        [size if isinstance(size, int) else None for size in each.shape] if torch.is_tensor(each) else None
        for each in (results if isinstance(results, tuple | list) else [results])
    ]


def _ask(answers: Answers, original: Callable[..., Any], node: Any, file: str, line: int) -> Any:
    asked = node.expr  # before the answer can change it
    answer = original(node, file, line)
    if asked.free_symbols and _is_for_the_code(file):
        is_bool = isinstance(answer, bool)
        statement = (asked if answer else sympy.Not(asked)) if is_bool else sympy.Eq(asked, answer)
        answers[node.shape_env, statement] = None
    return answer


def _is_for_the_code(file: str) -> bool:
    if file.endswith((".h", ".cpp")):
        # The bindings make a constant of a size that they are given. The operators are elsewhere.
        return "csrc" in file
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    asker = str(frame and frame.f_globals.get("__name__"))
    return asker.startswith(_FOR_THE_CODE) or not asker.startswith(_FOR_OPERATORS)


def _contains(
    answers: Answers,
    original: Callable[..., Any],
    items: Any,
    sought: Any,
    tx: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    items = list(items)
    for item in items if sought.is_python_constant() else ():
        if isinstance(item, SymNodeVariable | BaseListVariable) and not item.is_python_constant():
            equal = BuiltinVariable(operator.eq).call_function(tx, [item, sought], {})
            if equal.evaluate_expr() if isinstance(equal, SymNodeVariable) else equal.as_python_constant():
                return ConstantVariable.create(True)
    return original(items, sought, tx, *args, **kwargs)


def _pin_operands(answers: Answers, handler: Callable[..., None], tx: Any, instruction: Any) -> None:
    """Makes constants of symbolic numbers whose identity or `__class__` the code is about to ask for."""
    places = (-2, -1) if instruction.opname == "IS_OP" else (-1,) if instruction.argval == "__class__" else ()
    operands = [tx.stack[place] for place in places]
    is_asked = any(each.is_realized() and isinstance(each.realize(), SymNodeVariable) for each in operands)
    if is_asked and all(class_of(each) in (bool, int, float) for each in operands):
        for place, each in zip(places, operands, strict=True):
            if isinstance(each.realize(), SymNodeVariable):
                tx.stack[place] = ConstantVariable.create(each.realize().evaluate_expr())
    handler(tx, instruction)


def _ask_outright(
    answers: Answers, original: Callable[..., Any], callee: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if args and any(callee.value is each for each in _SOFT_QUESTIONS):
        asked = args[0].realize()
        if isinstance(asked, SymNodeVariable) and asked.sym_num.node.has_hint():
            args = [ConstantVariable.create(bool(asked.sym_num))]
    return original(callee, tx, args, kwargs)


def _keep_indexing(answers: Answers, original: Callable[..., None], output: Any) -> None:
    """Hides each indexing of a tensor from the pass that drops it if nothing reads its values."""
    found = output.graph.find_nodes(op="call_function", target=operator.getitem)
    kept = [node for node in found if torch.is_tensor(getattr(node.args[0], "meta", {}).get("example_value"))]
    for node in kept:
        node.target = torch.Tensor.__getitem__
    original(output)
    for node in kept:
        node.target = operator.getitem


PLAIN_DIVISION = (
    Patch(
        "torch._meta_registrations:div_rtn",
        "a pool would guard on the remainder of its size, though Python's division rounds down already",
        value(operator.floordiv),
    ),
)
_PATCHES = (
    tuple(
        Patch(
            f"torch.fx.experimental.sym_node:SymNode.{name}",
            "an export keeps no sign of a question that any size from 2 up answers alike",
            around(_ask),
        )
        for name in ("guard_bool", "guard_int", "guard_float")
    )
    + tuple(
        Patch(
            f"torch._dynamo.{module}:iter_contains",
            "Dynamo says that no constant is among symbolic numbers, as in `3 in x.shape`",
            around(_contains),
        )
        for module in ("utils", "variables.lists")
    )
    + (
        Patch(
            "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function",
            "`guard_or_false` and its like answer for sizes from 2 up, and leave no sign of the question",
            around(_ask_outright),
        ),
        Patch(
            "torch._dynamo.output_graph:OutputGraph.remove_unused_graphargs",
            "Dynamo drops a slice of which the code reads only the shape, though that differs at size 1",
            around(_keep_indexing),
        ),
    )
    + instruction_patches(
        "^(IS_OP|LOAD_ATTR)$", "Dynamo takes a symbolic number for no plain one", _pin_operands
    )
)
