"""Makes Dynamo take a given side of each branch on data, and leave a marker in the graph."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_bool

from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.compat.scalars import FromData, known_value, spelling
from aotc.compiler.trace.errors import TraceError


@dataclass
class Sides:
    """One path through a trace's branches. It takes the `given` sides, then the true ones, up to `most`.

    `taken` has the side that it took of each condition, in order. `numbers` are the tensors that stand for
    numbers among the arguments. A branch on those alone takes their side, and asserts that a call does too.
    """

    given: list[bool]
    most: int
    numbers: Sequence[torch.Tensor]
    taken: dict[str, bool] = field(default_factory=dict)


def _jump(sides: Sides, handler: Callable[..., object], tx: Translator, instruction: Instruction) -> object:
    value = tx.stack[-1].realize()
    number = value.sym_num if isinstance(value, SymNodeVariable) else None
    is_bool = isinstance(number, torch.SymBool)
    # `a or b` gives `a` itself, so only a bool can be replaced by its truth there.
    keeps_value = instruction.opname.endswith("_OR_POP")
    assert tx.instruction_pointer is not None
    is_assert = tx.instructions[tx.instruction_pointer].opname == "LOAD_ASSERTION_ERROR"
    if (is_bool or not keeps_value) and not is_assert:
        tx.stack[-1] = _decide(sides, tx, value)
    elif isinstance(number, torch.SymBool) and "IF_TRUE" in instruction.opname and not number.node.has_hint():
        # An export drops the check of a value that nothing else uses.
        line = instruction.positions and instruction.positions.lineno
        check = (value.as_proxy(), f"the assert at line {line} failed")
        tx.output.create_proxy("call_function", torch.ops.aten._assert_scalar.default, check, {})
    return handler(tx, instruction)


def _decide(sides: Sides, tx: Translator, value: VariableTracker) -> VariableTracker:
    if isinstance(value, TensorVariable):
        value = value.call_method(tx, "item", [], {})
    if not isinstance(value, SymNodeVariable):
        return value
    if not isinstance(value.sym_num, torch.SymBool):
        differs = tx.output.create_proxy("call_function", operator.ne, (value.as_proxy(), 0), {})
        return _decide(sides, tx, SymNodeVariable.create(tx, differs))
    with contextlib.suppress(GuardOnDataDependentSymNode):
        return ConstantVariable.create(guard_bool(value.sym_num))
    with contextlib.suppress(FromData):
        side = bool(known_value(value.as_proxy().node, sides.numbers))
        holds = value.as_proxy()
        if not side:
            holds = SymNodeVariable.create(
                tx, tx.output.create_proxy("call_function", torch.sym_not, (holds,), {})
            ).as_proxy()
        check = (holds, "a number takes the other side of a branch")
        tx.output.create_proxy("call_function", torch.ops.aten._assert_scalar.default, check, {})
        return ConstantVariable.create(side)
    condition, count = spelling(value.as_proxy().node), len(sides.taken)
    if condition not in sides.taken:
        if count >= sides.most:
            raise TraceError("it has too many branches on data")  # A loop that ends on data would never end.
        sides.taken[condition] = sides.given[count] if count < len(sides.given) else True
        marked = (value.as_proxy(), sides.taken[condition])
        tx.output.create_proxy("call_function", torch.ops.aotc.branch.default, marked, {})
    return ConstantVariable.create(sides.taken[condition])


TAKE_SIDES = instruction_patches(
    "IF_TRUE|IF_FALSE", "Dynamo stops at an `if` whose condition it cannot know", _jump
)
