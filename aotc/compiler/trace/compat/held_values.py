"""Answers for the stand-ins in a trace, and stops it where code asks what only the real value knows."""

import itertools
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    SymNodeVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.functions import BaseUserFunctionVariable
from torch._dynamo.variables.lists import SizeVariable

from aotc.compat.patches import Patch, around
from aotc.compiler.trace import stand_ins
from aotc.compiler.trace.compat.callees import plain_function
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.compiler.trace.stand_ins import ITEM, NONE_TEST, TRUTH, Held, HeldIndex, StandIn


@dataclass
class Listener:
    """What the traces of one layer did with their stand-ins. `members` has each submodule's path, by its id.

    `indices` are the paths of the attributes that are held. `calls` numbers each callback. A trace stops with
    a `refusal`, which may be that it `needed` the value of the held argument or attribute that is named.
    """

    members: Mapping[int, str]
    indices: Collection[str]
    calls: dict[str, tuple[int, Any]] = field(default_factory=dict)
    needed: str | None = None
    refusal: TraceError | None = None
    _types: dict[str, object] = field(default_factory=dict)
    _shared: list[tuple[torch.Tensor, int]] = field(default_factory=list)

    def changes_what_is_shared(self) -> bool:
        """Whether a trace wrote to a tensor that a cache may hold too."""
        return any(tensor._version != version for tensor, version in self._shared)

    def place(self, variable: VariableTracker) -> str | None:
        """The path of the submodule that `variable` is, if it is one."""
        is_module = issubclass(_class(variable), torch.nn.Module)
        return self.members.get(id(getattr(variable.realize(), "value", None))) if is_module else None

    def answer(self, tx: Translator, function: Any, args: list[Any]) -> tuple[object] | None:
        """The result of a call of one of the functions that ask the listener, else `None`."""
        if function is stand_ins.place_of:
            if (path := self.place(args[0])) is None:
                self._refuse(tx, "it gives its KV cache or its attention a module that it does not hold")
            return (path,)
        if function is stand_ins.note_call:
            if not all(arg.is_python_constant() for arg in args):
                self._refuse(tx, "it gives its KV cache or its attention more than tensors and constants")
            call = [arg.as_python_constant() for arg in args]
            return (self.calls.setdefault(repr(call), (len(self.calls), call))[0],)
        if function is stand_ins.note_shared:
            fakes = [item.as_proxy().node.meta["example_value"] for item in args[0].items]
            self._shared += [(fake, fake._version) for fake in fakes]
            return (None,)
        if function is stand_ins.stored_type:
            name = args[0].as_python_constant()
            if len(args) > 1 and not any(isinstance(item, SymNodeVariable) for item in args[1].items):
                self._types[name] = args[1].as_python_constant()
            if len(args) == 1 and name not in self._types:
                self._refuse(tx, "it reads keys and values that another layer put in the KV cache")
            return (self._types.get(name),)
        if function is isinstance and issubclass(cls := _class(args[0]), stand_ins.HeldCache):
            caches, asked = sys.modules["transformers.cache_utils"], args[1].realize()
            if getattr(asked, "value", None) in (caches.Cache, caches.EncoderDecoderCache):
                return (asked.value is caches.Cache or cls is stand_ins.HeldPair,)
        return None

    def use(self, tx: Translator, variables: Iterable[VariableTracker], how: str) -> None:
        """Stops the trace if any of these is a stand-in that does not offer this."""
        for variable in () if _is_ours(tx) else variables:
            cls = _class(variable)
            if not issubclass(cls, StandIn) or how in cls.offers:
                continue
            if cls in (Held, HeldIndex):
                held: Any = variable.realize()
                self.needed = tx.output.side_effects.load_attr(held, "name").as_python_constant()
            self._refuse(tx, f"it needs its KV cache's {how}, which compiled code cannot ask for")

    def _refuse(self, tx: Any, reason: str) -> NoReturn:
        while _is_ours(tx) and getattr(tx, "parent", None):
            tx = tx.parent
        self.refusal = Refusal(reason, f"{tx.f_code.co_filename}:{tx.lineno}")
        raise self.refusal


def _call(
    listener: Listener,
    original: Callable[..., None],
    tx: Translator,
    callee: VariableTracker,
    args: list[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> None:
    if listener.needed and listener.refusal:
        raise listener.refusal  # The tracer is trying again with more constants, which will not help.
    callee = callee.realize()
    function = plain_function(callee)
    if (answer := listener.answer(tx, function, args)) is not None:
        tx.push(SourcelessBuilder.create(tx, answer[0]))
        return
    if listener.members and function is not None and function is _attention_function():
        callee = _traced(stand_ins.attention)
    elif not isinstance(callee, BaseUserFunctionVariable | UserDefinedObjectVariable):
        # A method of a dict, say, looks at its first argument, and `super().__call__` hands the others on.
        seen = [*args, *kwargs.values()] if function else args[:1]
        name = args[1] if function in (getattr, hasattr) else None
        how = name.as_python_constant() if name and name.is_python_constant() else "class or value"
        listener.use(tx, _with_items(seen), "class or value" if function is hasattr else how)
    original(tx, callee, args, kwargs)


def _run(listener: Listener, handler: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
    name, top = instruction.opname, tx.stack[-1:]
    if name == "LOAD_ATTR" and (place := listener.place(top[0])) is not None:
        path = f"{place}.{instruction.argval}".lstrip(".")
        if path in listener.indices:
            # Dynamo does not read the attribute, so the trace has no fact about it.
            held = tx.inline_user_function_return(
                _traced(stand_ins.held_index), [ConstantVariable.create(path)], {}
            )
            tx.stack[-1] = held
            return
    if name == "COMPARE_OP" and instruction.argval == "!=" and _checks_a_shape(tx):
        tx.inline_user_function_return(_traced(stand_ins.insist_on_shape), tx.stack[-2:], {})
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        listener.use(tx, top, instruction.argval)
    elif "NONE" in name or (name == "IS_OP" and any(map(_is_none, tx.stack[-2:]))):
        listener.use(tx, tx.stack[-2:] if name == "IS_OP" else top, NONE_TEST)
    elif "_IF_" in name or name in ("UNARY_NOT", "TO_BOOL"):
        listener.use(tx, top, TRUTH)
    elif name.endswith("_SUBSCR"):
        listener.use(tx, tx.stack[-2:-1], ITEM)
        listener.use(tx, () if issubclass(_class(tx.stack[-2]), StandIn) else _with_items(top), "value")
    elif name.endswith("_OP"):
        # Two tuples may be joined without a look at their items.
        listener.use(tx, tx.stack[-2:] if name == "BINARY_OP" else _with_items(tx.stack[-2:]), "value")
    else:
        listener.use(tx, tx.stack[-2:] if name == "FORMAT_VALUE" else top, "value")
    handler(tx, instruction)


def _checks_a_shape(tx: Any) -> bool:
    """Whether the comparison that comes next is that of `if x.shape != (...): raise ...`."""
    one, other = (each.realize() if each.is_realized() else None for each in tx.stack[-2:])
    jump, *later = tx.instructions[tx.instruction_pointer :]
    body = [each.opname for each in itertools.takewhile(lambda each: each is not jump.target, later)]
    only_raises = body[-1:] == ["RAISE_VARARGS"] and not re.search("JUMP|RETURN", " ".join(body))
    is_shape = isinstance(one, SizeVariable) and isinstance(other, TupleVariable)
    return is_shape and "IF_FALSE" in jump.opname and only_raises


def _traced(function: Any) -> Any:
    return UserFunctionVariable(function)


def _attention_function() -> object:
    modeling = sys.modules.get("transformers.modeling_utils")
    function = modeling and modeling.ALL_ATTENTION_FUNCTIONS["sdpa"]
    # A function that a user put in its place may give anything.
    return function if getattr(function, "__module__", "").startswith("transformers.") else None


def _is_ours(tx: Any) -> bool:
    """Whether aotc's code is running. Dynamo's own Python for a builtin runs on behalf of its caller."""
    name = str(tx.f_globals.get("__name__")) if tx else "aotc."
    return _is_ours(tx.parent) if name.startswith("torch._dynamo") else name.startswith("aotc.")


def _is_none(variable: VariableTracker) -> bool:
    is_constant = variable.is_realized() and isinstance(variable.realize(), ConstantVariable)
    return is_constant and variable.as_python_constant() is None


def _with_items(variables: Iterable[Any]) -> list[VariableTracker]:
    """These, and the items of each list or tuple among them."""
    found = list(variables)
    realized = [each.realize() for each in found if each.is_realized()]
    return found + [
        i for each in realized if isinstance(each, ListVariable | TupleVariable) for i in each.items
    ]


def _class(variable: Any) -> type:
    """The class of what may be a stand-in. Realizing a variable would count as a read of it."""
    if not variable.is_realized():
        return variable.peek_type()
    held = variable.realize()
    return held.python_type() if isinstance(held, UserDefinedObjectVariable) else object


_UNKNOWN = "Dynamo would answer of a stand-in what may not be true of the value that it stands for"
LISTENING = (
    Patch("torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", _UNKNOWN, around(_call)),
    *instruction_patches(
        r"^(LOAD_(ATTR|METHOD)|.*JUMP.*_IF_.*|UNARY_.*|TO_BOOL|.*_SUBSCR|(IS|COMPARE|CONTAINS|BINARY)_OP"
        r"|GET_ITER|UNPACK_.*|FORMAT_(VALUE|SIMPLE)|MATCH_(MAPPING|SEQUENCE))$",
        _UNKNOWN,
        _run,
    ),
)
