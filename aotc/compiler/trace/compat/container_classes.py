"""Notes whether traced code could tell a dict that it is given from another mapping, or a list from a tuple.

It cannot so long as it only reads the items. Anything else that it does to the container counts as telling.
"""

import sys
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import BaseListVariable, ConstDictVariable, SliceVariable, VariableTracker
from torch._dynamo.variables.functions import BaseUserFunctionVariable

from aotc.compat.patches import Patch, around
from aotc.compiler.trace.compat.container_questions import ContainerQuestions, class_of
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.errors import Refusal
from aotc.ir.plan import Arg, Tree
from aotc.modules.containers import FIELDS, MAPPING, SEQUENCE

_ANY_KIND = {"dict": MAPPING, "collections:OrderedDict": MAPPING, MAPPING: MAPPING}
_ANY_KIND |= {"list": SEQUENCE, "tuple": SEQUENCE}
_METHODS = {MAPPING: ("keys", "values", "items", "get"), SEQUENCE: ("index", "count")}
_READERS = (len, bool, iter, list, tuple, dict, set, enumerate, zip, map, sorted, sum, min, max, any, all)
# Methods that compare their arguments with their owner's items, or print them.
_LOOKING = ("count", "index", "remove", "format", "format_map")
# Dynamo walks a tree in ways of its own, which run none of the code that asks for a node's class.
_TREES = ("torch.utils._pytree", "torch.utils._cxx_pytree", "torch._dynamo.polyfills.pytree", "optree")
_ABSTRACT = (object, abc.Sized, abc.Iterable, abc.Container, abc.Collection)


@dataclass
class ContainerClasses:
    """`told` has the place of each container whose class may matter, and `by_field` of each read so."""

    containers: ContainerQuestions
    told: set[str] = field(default_factory=set)
    by_field: set[str] = field(default_factory=set)

    @property
    def is_needed(self) -> bool:
        """Whether the call has any container that another could stand for."""
        return any(tree.kind in _ANY_KIND for _, tree in self.containers.places)

    @property
    def loose(self) -> set[str]:
        """The places of the containers that another may stand for."""
        return {place for place, tree in self.containers.places if tree.kind in _ANY_KIND} - self.told

    def loosened(self, pattern: Arg, place: str) -> Arg:
        """The pattern of an argument, with the widest kind for each container that the trace allows."""
        if not isinstance(pattern, Tree):
            return pattern
        if pattern.kind == MAPPING and place in self.told:
            name = place.partition("/")[0]
            raise Refusal(f"it does more than read the items of a mapping in {name}, which is no dict")
        kind = FIELDS if place in self.by_field else _ANY_KIND.get(pattern.kind)
        items = tuple(self.loosened(item, f"{place}/{n}") for n, item in enumerate(pattern.items))
        return replace(pattern, kind=kind if kind and place in self.loose else pattern.kind, items=items)

    def tell(self, variables: Iterable[VariableTracker]) -> None:
        """Notes that the class of each of these may matter, and that of each container inside."""
        self.told.update(given[0] for each in _nested(variables) if (given := self.containers.place(each)))

    def read(self, variable: VariableTracker, name: str) -> None:
        """Notes that the code read an attribute."""
        if given := self.containers.place(variable):
            place, tree = given
            if name in _METHODS.get(_ANY_KIND.get(tree.kind, ""), ()):
                return
            is_field = tree.kind == MAPPING and name in tree.keys and not hasattr(dict, name)
            (self.by_field if is_field else self.told).add(place)

    def call(self, function: Any, args: list[VariableTracker], result: VariableTracker) -> None:
        """Notes a call of a function that Dynamo does not look into."""
        given = self.containers.place(args[0])
        if function is isinstance:
            if given and not _is_alike(_ANY_KIND.get(given[1].kind), args[1]):
                self.told.add(given[0])
        elif function in (getattr, hasattr) and args[1].is_python_constant():
            self.read(args[0], args[1].as_python_constant())
        elif function is map and not isinstance(args[0].realize(), BaseUserFunctionVariable):
            self.tell(item for each in args[1:] for item in _items(each))
        elif function not in _READERS:
            self.tell(args)
        elif given and result.is_realized() and result.realize() is args[0].realize():
            self.told.add(given[0])  # as `tuple(items)` gives a tuple itself


def _is_alike(kind: str | None, classes: VariableTracker) -> bool:
    """Whether `isinstance` of these classes says the same of every container of a kind."""
    named = classes.as_python_constant() if classes.is_python_constant() else None
    listed: Any = named if isinstance(named, tuple) else getattr(named, "__args__", (named,))
    listed = [getattr(cls, "__origin__", cls) for cls in listed]
    if kind is None or not all(isinstance(cls, type) for cls in listed):
        return False
    if kind == SEQUENCE:
        return issubclass(list, tuple(listed)) == issubclass(tuple, tuple(listed))
    if any(cls in (*_ABSTRACT, abc.Mapping) for cls in listed):
        return True
    return not any(issubclass(cls, abc.Mapping) or cls.__module__ == "collections.abc" for cls in listed)


def _nested(variables: Iterable[Any]) -> Iterator[VariableTracker]:
    for variable in (each.realize() for each in variables if each.is_realized()):
        yield variable
        yield from _nested(_items(variable))


def _items(variable: Any) -> Iterable[VariableTracker]:
    """What a list, a tuple, a dict or a view of a dict holds."""
    variable = variable.realize() if variable.is_realized() else None
    variable = getattr(variable, "dv_dict", variable)
    items = variable.items if isinstance(variable, BaseListVariable | ConstDictVariable) else ()
    return items.values() if isinstance(items, dict) else items


def _are_containers(variables: Iterable[VariableTracker]) -> bool:
    return all(issubclass(class_of(each), list | tuple | dict) for each in variables)


def _is_ours(tx: Any) -> bool:
    return str(tx.f_globals.get("__name__")).startswith("aotc.")


def _call(
    classes: ContainerClasses,
    original: Callable[..., None],
    tx: Translator,
    callee: VariableTracker,
    args: list[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> None:
    original(tx, callee, args, kwargs)
    held = [getattr(callee.realize(), name, None) for name in ("fn", "_fn", "value")]
    function = next(filter(callable, held), None)
    module = str(getattr(function, "__module__", None) or "builtins")
    method = str(getattr(callee.realize(), "name", ""))
    if _is_ours(tx):
        pass
    elif module.startswith(_TREES):
        classes.tell([*args, *kwargs.values()])
    elif function is not None and args and module.partition(".")[0] in sys.stdlib_module_names:
        classes.call(function, args, tx.stack[-1])
    elif method in _LOOKING:
        classes.tell([*args, *kwargs.values(), *_items(getattr(callee.realize(), "obj", callee))])
    elif method.startswith("__"):  # such as a tensor's `__getitem__`
        classes.tell(args)


def _run(classes: ContainerClasses, handler: Callable[..., None], tx: Translator, step: Instruction) -> None:
    name, stack = step.opname, tx.stack
    if _is_ours(tx):
        pass
    elif name.startswith("LOAD_"):
        classes.read(stack[-1], step.argval)
    elif name.endswith("_SUBSCR"):
        # A slice of a list is a list, and a tensor is indexed by a list in another way than by a tuple.
        is_slice = stack[-1].is_realized() and isinstance(stack[-1].realize(), SliceVariable)
        classes.tell(stack[-2:] if is_slice or class_of(stack[-1]) is slice else stack[-1:])
    elif name == "IS_OP":
        classes.tell(stack[-2:] if _are_containers(stack[-2:]) else ())  # as in `tuple(items) is items`
    elif name == "CONTAINS_OP":
        classes.tell([stack[-2], *_items(stack[-1])] if _are_containers(stack[-2:-1]) else ())
    else:
        taken = {"BINARY_SLICE": stack[-3:], "MATCH_CLASS": stack[-3:]}
        classes.tell(taken.get(name, stack[-2:]))
    handler(tx, step)


_UNKNOWN = "an export keeps no sign of what the code did with a container"
NOTING_CLASSES = (
    Patch("torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", _UNKNOWN, around(_call)),
    *instruction_patches(
        r"^(LOAD_(ATTR|METHOD)|(BINARY|STORE)_SUBSCR|BINARY_SLICE|(IS|COMPARE|CONTAINS|BINARY)_OP"
        r"|FORMAT_(VALUE|SIMPLE)|MATCH_CLASS)$",
        _UNKNOWN,
        _run,
    ),
)
