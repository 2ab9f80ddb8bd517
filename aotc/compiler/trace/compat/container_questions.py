"""Notes what traced code asks of containers besides their items.

A plan describes a container by its class, keys and items. It has no word for which object that is, for its
other attributes, or for the order of a set.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable, VariableTracker

from aotc.ir.plan import Assumption, Tree
from aotc.modules.values import is_library

# These take a set, and give the same in whatever order it is.
_IGNORE_ORDER = ("len", "bool", "isinstance", "type", "set", "frozenset", "any", "all", "sorted")


def note_given(container: object, number: int) -> None:
    """Tells the listener that a container is an argument, or in one."""


def note_copied(container: object) -> None:
    """Tells the listener of a list or dict that a plan would make afresh."""


def same_object(one: object, other: object) -> bool:
    """`one is other`, which Dynamo cannot say of two containers unless the listener answers for it."""
    return one is other


def set_attributes(value: object) -> tuple[str, ...]:
    """The names of an object's own attributes. The listener answers with those that the traced code set."""
    return tuple(getattr(value, "__dict__", ()))


@dataclass
class ContainerQuestions:
    """What a trace asked. `places` has each container in the call, by its number in `note_given`.

    With `backwards`, the code is given the items of each set in the other order.
    """

    places: list[tuple[str, Tree]]
    backwards: bool = False
    walks_a_set: bool = False
    assumptions: set[Assumption] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)
    # By the id of Dynamo's variable: that variable, and its number.
    _given: dict[int, tuple[VariableTracker, int]] = field(default_factory=dict)

    def answer(self, tx: Translator, function: Any, args: list[VariableTracker]) -> VariableTracker | None:
        """The result of a call of one of the functions above that has one, else `None`."""
        if function is same_object:
            return ConstantVariable.create(args[0].realize() is args[1].realize())
        if function is set_attributes:
            stored = tx.output.side_effects.store_attr_mutations.get(args[0].realize(), ())
            known = torch.Tensor if args[0].is_tensor() else object
            names = [name for name in stored if name != "__dict__" and not hasattr(known, name)]
            return ConstantVariable.create(tuple(names))
        return None

    def call(self, function: Any, args: list[VariableTracker]) -> None:
        """Notes a call that has arguments."""
        if function is note_given:
            self._given[id(args[0].realize())] = (args[0].realize(), args[1].as_python_constant())
        elif function is note_copied and args[0].source and "root" in args[0].source.name:
            self.refusals.append("it returns a list or dict of the module's, which its caller may change")
        elif function is id and (given := self.place(args[0])):
            self.refusals.append(f"it asks which object {_named(given[0])} is, which a trace does not know")
        elif function is vars:
            self.read(args[0], "__dict__")
        elif (function is getattr or function is hasattr) and args[1].is_python_constant():
            self.read(args[0], args[1].as_python_constant(), may_be_missing=True)

    def compare(self, one: VariableTracker, other: VariableTracker) -> None:
        """Notes that the code asked whether two things are one object."""
        given = self.place(one) or self.place(other)
        if not given or one.realize() is other.realize() or class_of(one) is not class_of(other):
            return
        if all(self.place(each) or each.source for each in (one, other)):
            self.refusals.append(f"it asks which object {_named(given[0])} is, which a trace does not know")

    def read(self, variable: VariableTracker, name: str, may_be_missing: bool = False) -> None:
        """Notes that the code read an attribute of what may be an argument."""
        given = self.place(variable)
        if given is None or not (cls := class_of(variable)).__dictoffset__:
            return
        place, tree = given
        if name in tree.keys or name in getattr(cls, "__dataclass_fields__", ()):
            return
        self.assumptions.add(Assumption("inherited", place, name))
        if not (may_be_missing or hasattr(cls, name) or hasattr(cls, "__getattr__") or name == "__dict__"):
            self.refusals.append(f"it reads {name} of {_named(place)}, which is not one of its fields")

    def walked(self, tx: Translator, variable: VariableTracker) -> VariableTracker:
        """What the code is to take items from, in the place of what may be a set."""
        if is_library(tx.f_globals.get("__name__")) or class_of(variable) not in (set, frozenset):
            return variable
        self.walks_a_set = True
        if not self.backwards:
            return variable
        assert isinstance(_reversed, FunctionType)
        return tx.inline_user_function_return(UserFunctionVariable(_reversed), [variable], {})

    def arguments(self, tx: Translator, function: Any, args: list[VariableTracker]) -> list[VariableTracker]:
        """`args`, with each set `walked` that a builtin takes items from."""
        is_builtin = getattr(function, "__module__", None) in ("builtins", "itertools", "_functools")
        if not is_builtin or function.__name__ in _IGNORE_ORDER:
            return args
        return [self.walked(tx, arg) for arg in args]

    def place(self, variable: VariableTracker) -> tuple[str, Tree] | None:
        """The place and pattern of a container among the arguments, if `variable` is one."""
        given = self._given.get(id(variable.realize())) if variable.is_realized() else None
        return self.places[given[1]] if given else None


def _reversed(items: Iterable[object]) -> list[object]:
    return [*items][::-1]


def class_of(variable: Any) -> type:
    """The class of a value. Realizing a variable would count as a read of it."""
    if not variable.is_realized():
        return variable.peek_type()
    try:
        return variable.python_type()
    except NotImplementedError:
        return object


def _named(place: str) -> str:
    name, _, inner = place.partition("/")
    return f"a container in its argument {name}" if inner else f"its argument {name}"
