"""Notes all that Dynamo reads while it traces a user's module. This file uses Dynamo's private API.

Dynamo's guards would not do. It installs none on the standard library, on an attribute that is missing or on
what it takes for a constant, and it guards all the keys of some dicts when one was looked up.
"""

import contextlib
import dis
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch._dynamo import symbolic_convert
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import DictGetItemSource, GlobalSource
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    TorchInGraphFunctionVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import constant_fold_functions, tracing_state_functions
from torch._guards import Source

from aotc.ops.modes import CALL_MODES, QUESTIONS, torch_function
from aotc.ops.values import is_library, is_users

# These keep code for compilers that gives what their eager code gives, and Dynamo cannot trace the latter.
_MADE_FOR_COMPILERS = ("transformers", "kernels", "einops")
# Instructions that depend on all of a dict, and for which some versions of Dynamo install no guard.
_USES_WHOLE = re.compile("IF_TRUE|IF_FALSE|UNARY_NOT|COMPARE_OP|FORMAT_VALUE")
_PURE = ("_assert", "_get_device_index", "get_enum", "is_complex", "is_floating_point", "promote_types")


@dataclass(frozen=True)
class Read:
    """One thing that a trace did with the value at one of Dynamo's sources.

    `kind` is the name of a guard, or one of these, with this `detail`:

        VALUE      it took the value, which is the detail
        SAME       it took it for the object that it has from the source in the detail
        IS         it asked whether it is that object
        ATTRIBUTE  it looked up the attribute of this name. HASATTR is for one that may be missing
        KEY        it looked up this key
        KEYS       it depends on all the keys, if this is a dict
    """

    source: Any
    kind: str
    detail: Any = None


@dataclass
class Reads:
    """What one trace read, in order, and `refusals`, which say what it read that no fact can check.

    `scope` holds the names that Dynamo's global sources start from. `inherited` lists the attributes that
    were looked up on classes, for those that have no source.
    """

    reads: list[Read] = field(default_factory=list)
    scope: dict[str, Any] = field(default_factory=dict)
    inherited: list[tuple[type, str]] = field(default_factory=list)
    tensor_attributes: set[str] = field(default_factory=set)
    questions: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)


@contextlib.contextmanager
def watching() -> Iterator[Reads]:
    """Notes what the export inside reads."""
    watcher, translator = _Watcher(), symbolic_convert.InstructionTranslatorBase
    inlining = symbolic_convert.InliningInstructionTranslator
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (VariableBuilder, "__call__", watcher.build),
        (Source, "make_guard", watcher.make_guard),
        (ConstDictVariable, "install_dict_contains_guard", watcher.contains),
        (ConstDictVariable, "getitem_const_raise_exception_if_absent", watcher.get_item),
        (translator, "_load_attr", watcher.load_attribute),
        (translator, "call_function", watcher.call),
        (inlining, "get_globals_source_and_value", watcher.find_global),
        (OutputGraph, "compile_subgraph", watcher.finish),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, hook in hooks:
            stack.enter_context(mock.patch.object(owner, name, _around(getattr(owner, name), hook)))
        for each in (*translator.__subclasses__(), *inlining.__subclasses__()):
            for name, code in dis.opmap.items():
                hook = watcher.compare_identity if name == "IS_OP" else watcher.use_whole
                if name == "IS_OP" or _USES_WHOLE.search(name):
                    stack.callback(each.dispatch_table.__setitem__, code, each.dispatch_table[code])
                    each.dispatch_table[code] = _around(each.dispatch_table[code], hook)
        yield watcher.found


def _is_made_for_compilers(names: dict[str, Any]) -> bool:
    """Whether these are the globals of a package whose branches for a compiler are taken on trust."""
    return (names.get("__name__") or "").partition(".")[0] in _MADE_FOR_COMPILERS


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: hook(original, *args, **kwargs)


class _Watcher:
    """Each public method stands around one of Dynamo's, which it is given first."""

    def __init__(self) -> None:
        self.found = Reads()
        self._reads = self.found.reads
        self._subclassed_dicts: set[Any] = set()
        self._questions = {id(function): name for name in QUESTIONS if (function := torch_function(name))}

    def build(self, original: Any, builder: Any, value: Any) -> Any:
        source, start = builder.source, len(self._reads)
        self._reads.append(Read(source, "VALUE", value))
        ordered = builder.tx.output.guard_on_key_order
        was_ordered = source in ordered
        variable = original(builder, value)
        if isinstance(value, dict):
            # Dynamo guards the length and order of a subclass before it knows what will be asked of it.
            self._forget(start, source, "SEQUENCE_LENGTH")
            if source in ordered and not was_ordered:
                ordered.discard(source)
                self._subclassed_dicts.add(source)
        if variable.is_realized() and variable.source and variable.source.name != source.name:
            self._reads.append(Read(source, "SAME", variable.source))
        return variable

    def make_guard(self, original: Any, source: Any, function: Any) -> Any:
        guard, options = original(source, function), getattr(function, "keywords", {})
        if "attr" in options:
            kind = "HASATTR" if guard.create_fn_name() == "HASATTR" else "ATTRIBUTE"
            self._reads.append(Read(source, kind, options["attr"]))
        elif guard.create_fn_name() == "HASATTR":  # In torch 2.11, its source is the attribute.
            attribute = source if hasattr(source, "member") else source.base
            self._reads.append(Read(attribute.base, "HASATTR", attribute.member))
        elif "key" in options and guard.create_fn_name().startswith("DICT_"):
            self._reads.append(Read(source, "KEY", options["key"]))
        else:
            self._reads.append(Read(source, guard.create_fn_name()))
        return guard

    def contains(self, original: Any, table: Any, tx: Any, args: list[Any]) -> None:
        start = len(self._reads)
        original(table, tx, args)
        self._forget(start, table.source, "DICT_KEYS_MATCH")
        self._look_up(table, args[0])

    def get_item(self, original: Any, table: Any, tx: Any, key: Any) -> Any:
        self._look_up(table, key)
        return original(table, tx, key)

    def load_attribute(self, original: Any, tx: Any, name: str) -> None:
        self._attribute(tx.stack[-1], name, "ATTRIBUTE")
        original(tx, name)

    def find_global(self, original: Any, tx: Any, name: str) -> Any:
        names = tx.f_globals
        module = sys.modules.get(names.get("__name__"))
        if module and vars(module) is names and symbolic_convert._import_module(module.__name__) is module:
            return original(tx, name)
        # Dynamo would name the first module that it met under this name, though a file was imported afresh.
        source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", names))
        return names, VariableBuilder(tx, source)(names), DictGetItemSource(source, name)

    def compare_identity(self, original: Any, tx: Any, instruction: Any) -> None:
        one, other = (variable.source for variable in tx.stack[-2:])
        if one and other:
            self._reads.append(Read(one, "IS", other))
        original(tx, instruction)

    def use_whole(self, original: Any, tx: Any, instruction: Any) -> None:
        self._whole(tx.stack[-2 if instruction.opname == "COMPARE_OP" else -1 :])
        original(tx, instruction)

    def call(self, original: Any, tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        callee = callee.realize()
        function = _function(callee)
        caller = tx.f_globals.get("__name__")
        is_exempt = is_library(caller) or _is_made_for_compilers(tx.f_globals)
        is_opaque = isinstance(callee, TorchInGraphFunctionVariable)
        if (function is getattr or function is hasattr) and len(args) > 1 and args[1].is_python_constant():
            self._attribute(args[0], str(args[1].as_python_constant()), "HASATTR")
        if any(function is builtin for builtin in (bool, str, repr)):
            self._whole(args)
        if is_opaque and not is_exempt and tracing_state_functions().get(function):
            tx.push(ConstantVariable.create(False))  # As eager code is told, that it is not being compiled.
            return
        if is_users(function) and not _is_made_for_compilers(function.__globals__):
            # Dynamo would run one that is allowed in the graph, or is said to be constant, without looking.
            if is_opaque:
                callee = UserFunctionVariable(function, source=callee.source)
            callee.is_constant = False
        is_plain = type(callee) is UserFunctionVariable and not is_users(function)
        is_torchs = is_opaque or (is_plain and function.__module__.startswith("torch."))
        original(tx, callee, args, kwargs)
        if name := self._questions.get(id(function)):
            # torch's own layers ask for their fast paths, which give the same results.
            if name not in CALL_MODES or not is_library(caller):
                self._ask(name, args, kwargs)
        elif is_torchs and not is_exempt and _is_question(function, [*args, *kwargs.values()], tx.stack[-1]):
            self.found.refusals.append(f"it asks torch for {function.__name__}(), which cannot be checked")

    def finish(self, original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._reads += [Read(source, "DICT_KEYS_MATCH") for source in graph.guard_on_key_order]
        graph.guard_on_key_order.update(self._subclassed_dicts)
        self.found.scope |= graph.global_scope
        self._reads = []  # From here on, Dynamo reads for itself.
        return original(graph, *args, **kwargs)

    def _forget(self, start: int, source: Any, kind: str) -> None:
        self._reads[start:] = [r for r in self._reads[start:] if r.kind != kind or r.source != source]

    def _whole(self, variables: list[Any]) -> None:
        self._reads += [Read(variable.source, "KEYS") for variable in variables if variable.source]

    def _look_up(self, table: Any, key: Any) -> None:
        if table.source and key.is_python_constant():
            self._reads.append(Read(table.source, "KEY", key.as_python_constant()))
        elif table.source:
            self._reads.append(Read(table.source, "DICT_KEYS_MATCH"))

    def _attribute(self, owner: Any, name: str, kind: str) -> None:
        owner = owner.realize()
        if owner.source:
            self._reads.append(Read(owner.source, kind, name))
        if owner.is_tensor():
            self.found.tensor_attributes.add(name)
        elif isinstance(owner, UserDefinedClassVariable):
            self.found.inherited.append((owner.value, name))
        elif isinstance(owner, UserDefinedObjectVariable):
            self.found.inherited.append((type(owner.value), name))

    def _ask(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = [("", arg) for arg in args] + [(f"{key}=", arg) for key, arg in kwargs.items()]
        values = [(key, arg.as_python_constant() if arg.is_python_constant() else arg) for key, arg in given]
        if all(value is None or type(value) in (bool, int, str) for _, value in values):
            self.found.questions.add(f"torch.{name}({', '.join(f'{key}{value!r}' for key, value in values)})")
        else:
            self.found.refusals.append(f"it asks torch for {name}() of an object, which cannot be checked")


def _function(callee: Any) -> Any:
    """The function that one of Dynamo's variables stands for, or `None` if it is another kind of callable."""
    if isinstance(callee, UserFunctionVariable):
        return callee.fn
    # From torch 2.13, some builtins have classes of their own.
    is_builtin = type(callee).__name__.endswith("BuiltinVariable")
    return (
        callee.as_python_constant()
        if is_builtin or isinstance(callee, TorchInGraphFunctionVariable)
        else None
    )


def _is_question(function: Any, args: list[Any], result: Any) -> bool:
    """Whether Dynamo answered a call of torch's from the state of this process."""
    if function in tracing_state_functions() or getattr(function, "__name__", "") in _PURE:
        return False
    is_answer = result.is_python_constant() and result.as_python_constant() is not None
    return function in constant_fold_functions or (is_answer and not args)
