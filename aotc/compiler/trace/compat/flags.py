"""Finds the flags that only change how a result is wrapped, within the trace of the call itself.

A flag is suspected if the code looks at it after its last operator. The forward is then traced again with
each other value. It must repeat the same operators on the same operands, and return the same tensors. That
costs little, since a submodule that is called exactly as before is not entered again.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    BaseListVariable,
    ConstantVariable,
    ConstDictVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch.fx import Node

from aotc.compat.patches import Patch, around
from aotc.compiler.trace.compat.callees import plain_function
from aotc.compiler.trace.compat.exporting import dropped_effects
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.compat.scalars import spelling

Flag: TypeAlias = tuple[str, bool | None]  # an argument, and another value of it
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size, int, float)
_MOST_FLAGS = 3
_DEEPEST = 12  # A value that is nested deeper looks like no other.


def try_flags(call: Callable[[str, bool | None], list[object]], result: list[object]) -> None:
    """Gives the listener the flat result, and a function that gives it for another value of a flag."""


class Place(NamedTuple):
    """Stands for the tensor or number at this place in the call's own flat result."""

    number: int


class _Differs(Exception):
    """The forward does other work for another value of a flag."""


class _Logged(NamedTuple):
    """A call of a submodule: how much work had been done by its end, its result, and how that looked."""

    end: int
    result: VariableTracker
    looks: Hashable


@dataclass
class Flags:
    """`values` are the call's arguments that may be flags. `is_free` says which others `**kwargs` takes.

    `found` gets the flat result for each flag and value that changes nothing else. `has_tried` says that the
    forward was traced more than once. A flag is `unfit` if another value made the code read a number, such as
    a count of steps to log, since every call would then be held to that number.
    """

    values: Mapping[str, bool | None]
    is_free: Callable[[str], bool]
    found: dict[Flag, list[object]] = field(default_factory=dict)
    has_tried: bool = False
    unfit: set[str] = field(default_factory=set)
    _read: set[str] = field(default_factory=set)
    _flag: str = ""
    _output: Any = None
    _last_seen: dict[str, int] = field(default_factory=dict)
    _log: dict[Hashable, _Logged] = field(default_factory=dict)
    # The nodes that do work, in order. A repeat has come as far as `_done`, and `_twins` pairs its nodes off.
    _work: list[Node] = field(default_factory=list)
    _known: set[Node] = field(default_factory=set)
    _done: int | None = None
    _twins: dict[Node, Node] = field(default_factory=dict)

    def load(self, tx: Translator, name: str) -> None:
        """Notes that the code has just loaded a local variable."""
        variable, names = tx.stack[-1], tx.f_code.co_consts
        if self._done is not None or not isinstance(variable, ConstantVariable):
            return
        is_flag = type(variable.value) is bool or type(self.values.get(name)) is bool
        if is_flag and (name in self.values or (name in names and self.is_free(name))):
            self._last_seen[name] = self._progress(tx)

    def call_module(self, tx: Translator, call: Callable[[], None], module: object, operands: object) -> None:
        """Makes a call of a submodule, or gives its earlier result."""
        start = self._progress(tx)
        key = (start, id(module), self._looks(tx, operands), self._state(tx))
        logged = self._log.get(key) if self._done is not None else None
        if logged and self._looks(tx, logged.result) == logged.looks:
            self._done = logged.end
            tx.push(logged.result)
            return
        call()
        if self._done is None and key[2:] == (self._looks(tx, operands), self._state(tx)):
            self._log[key] = _Logged(self._progress(tx), tx.stack[-1], self._looks(tx, tx.stack[-1]))

    def try_all(self, tx: Any, call: VariableTracker, result: Any) -> None:
        """Fills `found`, and leaves Dynamo's graph as it was."""
        end, own = self._progress(tx), [self._looks(tx, token) for token in result.items]
        suspects = [name for name, progress in self._last_seen.items() if progress == end][:_MOST_FLAGS]
        if not end or not suspects or any(dropped_effects(tx.output)):
            return
        kept, self.has_tried = set(self._known), True
        for name, value in itertools.product(suspects, (False, True, None)):
            if value is not self.values.get(name, ...):
                with contextlib.suppress(_Differs):
                    self.found[name, value] = self._repeat(tx, call, (name, value), own)
        for node in reversed([*tx.output.graph.nodes]):
            if node not in kept and node.op != "placeholder":
                tx.output.remove_node(node)
        self._done = None

    def read(self, source: str, value: object) -> None:
        """Notes that the code read a value from outside the call."""
        if type(value) in (int, float) and self._done is None:
            self._read.add(source)
        elif type(value) in (int, float) and source not in self._read:
            self.unfit.add(self._flag)

    def check_repeat(self, function: object) -> None:
        """Ends a repeat that is about to do what cannot be undone."""
        if self._done is not None and function is print:
            raise _Differs

    def _repeat(self, tx: Any, call: Any, flag: Flag, own: list[Hashable]) -> list[object]:
        self._known.update(tx.output.graph.nodes)
        self._flag = flag[0]
        self._done, before, grad = 0, tx.output.side_effects.clone(), torch.is_grad_enabled()
        try:
            tokens = call.call_function(tx, [*map(ConstantVariable.create, flag)], {}).items
            if self._progress(tx) != len(self._work) or any(dropped_effects(tx.output)):
                raise _Differs
        except RestartAnalysis:
            raise
        except Exception as error:  # Whatever does not trace is not served.
            tx.output.side_effects = before
            torch.set_grad_enabled(grad)
            raise _Differs from error
        looks = [self._looks(tx, token) for token in tokens]
        if {*filter(_is_computed, looks)} != {*filter(_is_computed, own)}:
            raise _Differs
        return [
            Place(own.index(each)) if _is_computed(each) else token.as_python_constant()
            for token, each in zip(tokens, looks, strict=True)
        ]

    def _progress(self, tx: Translator) -> int:
        """How many nodes of work the call has done. Raises if a repeat has done other work."""
        if tx.output is not self._output:  # Dynamo may start afresh.
            self._output, self._done = tx.output, None
            for table in (self.found, self._last_seen, self._log, self._work, self._known, self._twins):
                table.clear()
        fresh = [*itertools.takewhile(lambda node: node not in self._known, reversed(tx.output.graph.nodes))]
        self._known.update(fresh)
        work = [node for node in reversed(fresh) if _does_work(node)]
        if self._done is None:
            self._work += work
            return len(self._work)
        for node in work:
            twin = self._work[self._done] if self._done < len(self._work) else None
            if twin is None or self._spelt(node) != self._spelt(twin):
                raise _Differs
            self._twins[node], self._done = twin, self._done + 1
        return self._done

    def _spelt(self, node: Node) -> str:
        return repr((node.op, node.target, torch.fx.map_arg((node.args, node.kwargs), self._named)))

    def _named(self, node: Node) -> Any:
        twin = self._twins.get(node, node)
        return (
            twin
            if _does_work(node) or node.op == "placeholder"
            else (node.op == "get_attr" and node.target, _number(node))
        )

    def _state(self, tx: Translator) -> Hashable:
        """What has been stored in globals and in objects that were there before the call."""
        stored = tx.output.side_effects.store_attr_mutations
        return tuple((id(owner), self._looks(tx, stored[owner])) for owner in stored if owner.source)

    def _looks(self, tx: Translator, value: Any, depth: int = 0) -> Hashable:
        """Equal for two values only if no code can tell them apart."""
        if depth > _DEEPEST:
            return object()
        if isinstance(value, dict):
            return tuple(
                (self._looks(tx, getattr(key, "vt", key), depth + 1), self._looks(tx, item, depth + 1))
                for key, item in value.items()
            )
        if isinstance(value, list | tuple):
            return tuple(self._looks(tx, item, depth + 1) for item in value)
        if not isinstance(value, VariableTracker):
            return value
        # Realizing a variable would count as a read of it.
        if not value.is_realized():
            return id(value.peek_value())  # type: ignore[attr-defined]
        value = value.realize()
        if isinstance(value, TensorVariable | SymNodeVariable):
            return _Computed(self._named(value.as_proxy().node))
        if isinstance(value, ConstantVariable):
            return repr(value.value)
        if isinstance(value, BaseListVariable | ConstDictVariable):
            return value.python_type(), self._looks(tx, value.items, depth + 1)
        stored = tx.output.side_effects.store_attr_mutations.get(value, {})
        # A dict or tuple of another class keeps its items in a variable of its own.
        inner = [vars(value).get(name) for name in ("_base_vt", "_dict_vt", "_tuple_vt", "_list_vt")]
        which = id(value.value) if isinstance(value, UserDefinedObjectVariable) and value.source else value
        return which, self._looks(tx, [stored, *inner], depth + 1)


@dataclass(frozen=True)
class _Computed:
    """How a tensor or a symbolic number looks."""

    name: Hashable


def _is_computed(looks: Hashable) -> bool:
    return isinstance(looks, _Computed)


def _does_work(node: Node) -> bool:
    return node.op.startswith("call_") and not isinstance(node.meta.get("example_value"), _NUMBERS)


def _number(node: Node) -> str:
    return "" if node.op == "get_attr" else spelling(node)


def _call(
    flags: Flags,
    original: Callable[..., None],
    tx: Translator,
    callee: VariableTracker,
    args: list[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> None:
    callee = callee.realize()
    function, module = plain_function(callee), getattr(callee, "value", None)
    flags.check_repeat(function or module)
    if function is try_flags:
        flags.try_all(tx, *[arg.realize() for arg in args])
        tx.push(ConstantVariable.create(None))
    elif isinstance(module, torch.nn.Module) and callee.source:
        flags.call_module(tx, lambda: original(tx, callee, args, kwargs), module, (args, kwargs))
    else:
        original(tx, callee, args, kwargs)


def _load(flags: Flags, handler: Callable[..., None], tx: Translator, instruction: Instruction) -> None:
    handler(tx, instruction)
    flags.load(tx, instruction.argval)


def _build(flags: Flags, original: Callable[..., object], builder: Any, value: object) -> object:
    flags.read(builder.source.name, value)
    return original(builder, value)


_ONE_VALUE = "Dynamo traces one value of a flag, and another trace would cost as much again"
TRYING_FLAGS = (
    Patch(
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", _ONE_VALUE, around(_call)
    ),
    Patch("torch._dynamo.variables.builder:VariableBuilder.__call__", _ONE_VALUE, around(_build)),
    *instruction_patches("^LOAD_(FAST|FAST_CHECK|DEREF)$", _ONE_VALUE, _load),
)
