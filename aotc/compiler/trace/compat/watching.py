# mypy: ignore-errors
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

import torch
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
from torch._dynamo.variables.torch import tracing_state_functions
from torch._guards import Source

from aotc.compiler.trace.compat.cached_calls import CachedCalls, cached_function
from aotc.compiler.trace.compat.callees import asks_the_process, is_salted, operator_methods, plain_function
from aotc.modules.modes import CALL_MODES, QUESTIONS, torch_function
from aotc.modules.values import CONTAINERS, is_library, is_users

# These keep code for compilers that gives what their eager code gives, and Dynamo cannot trace the latter.
_MADE_FOR_COMPILERS = ("transformers", "kernels", "einops")
# Instructions that depend on all of a dict, and for which some versions of Dynamo install no guard.
_USES_WHOLE = re.compile("IF_TRUE|IF_FALSE|UNARY_NOT|COMPARE_OP|FORMAT_VALUE|DICT_MERGE|DICT_UPDATE")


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
        PRINTED    it made a string of it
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
        self._containers: dict[str, object] = {}
        self._cached = CachedCalls()
        # An export turns these off while it runs.
        self._switches = {id(each): each.enabled for each in (torch.backends.cudnn, torch.backends.mkldnn)}
        self._questions = {id(function): name for name in QUESTIONS if (function := torch_function(name))}

    def build(self, original: Any, builder: Any, value: Any) -> Any:
        source, start = builder.source, len(self._reads)
        self._reads.append(Read(source, "VALUE", value))
        if isinstance(value, CONTAINERS):
            self._containers[source.name] = value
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

    def contains(self, original: Any, table: Any, tx: Any, key: Any, **options: Any) -> None:
        start = len(self._reads)
        original(table, tx, key, **options)
        self._forget(start, table.source, "DICT_KEYS_MATCH")
        # torch 2.16 passes the key in a wrapper, and older ones in a list.
        self._look_up(table, key[0] if isinstance(key, list | tuple) else key.vt)

    def get_item(self, original: Any, table: Any, tx: Any, key: Any) -> Any:
        self._look_up(table, key)
        return original(table, tx, key)

    def load_attribute(self, original: Any, tx: Any, name: str) -> None:
        owner = tx.stack[-1].realize()
        self._attribute(owner, name, "ATTRIBUTE")
        original(tx, name)
        is_switch = name == "enabled" and id(getattr(owner, "value", None)) in self._switches
        if is_switch and not is_library(tx.f_globals.get("__name__")):
            tx.stack[-1] = ConstantVariable.create(self._switches[id(owner.value)])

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
        # Dynamo takes a tuple that it has from two places for two tuples.
        if one and other and {one.name, other.name} <= self._containers.keys():
            is_same = self._containers[one.name] is self._containers[other.name]
            tx.stack[-1] = ConstantVariable.create(is_same != bool(instruction.arg))

    def use_whole(self, original: Any, tx: Any, instruction: Any) -> None:
        self._whole(tx.stack[-2 if instruction.opname == "COMPARE_OP" else -1 :])
        if instruction.opname == "FORMAT_VALUE":
            self._printed(tx.stack[-1:])
        original(tx, instruction)

    def call(self, original: Any, tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        callee = callee.realize()
        function = plain_function(callee)
        caller = tx.f_globals.get("__name__")
        is_exempt = is_library(caller) or _is_made_for_compilers(tx.f_globals)
        is_opaque = isinstance(callee, TorchInGraphFunctionVariable)
        if (function is getattr or function is hasattr) and len(args) > 1 and args[1].is_python_constant():
            self._attribute(args[0], str(args[1].as_python_constant()), "HASATTR")
        if any(function is builtin for builtin in (bool, len, str, repr)):
            self._whole(args)
        if any(function is builtin for builtin in (str, repr, format)):
            self._printed(args)
        if is_opaque and not is_exempt and tracing_state_functions().get(function):
            tx.push(ConstantVariable.create(False))  # As eager code is told, that it is not being compiled.
            return
        if function is hash and not is_exempt and tx.f_code.co_name != "__hash__" and is_salted(args[0]):
            self.found.refusals.append("it takes a hash that differs from one process to the next")
        if is_users(function) and not _is_made_for_compilers(function.__globals__):
            # Dynamo would run one that is allowed in the graph, or is said to be constant, without looking.
            if is_opaque:
                callee = UserFunctionVariable(function, source=callee.source)
            callee.is_constant = False
        is_plain = type(callee) is UserFunctionVariable and not is_users(function)
        is_torchs = is_opaque or (is_plain and function.__module__.startswith("torch."))
        cached = cached_function(callee)
        start = len(tx.output.graph.nodes)
        original(tx, callee, args, kwargs)
        if cached and not _is_made_for_compilers(cached.__globals__):
            self._cached.note(cached, list(tx.output.graph.nodes)[start:], tx.stack[-1])
        if name := self._questions.get(id(function)):
            # torch's own layers ask for their fast paths, which give the same results.
            if name not in CALL_MODES or not is_library(caller):
                self._ask(name, args, kwargs)
        elif (
            is_torchs
            and not is_exempt
            and asks_the_process(function, [*args, *kwargs.values()], tx.stack[-1])
        ):
            self.found.refusals.append(f"it asks torch for {function.__name__}(), which cannot be checked")

    def finish(self, original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._reads += [Read(source, "DICT_KEYS_MATCH") for source in graph.guard_on_key_order]
        graph.guard_on_key_order.update(self._subclassed_dicts)
        self.found.scope |= graph.global_scope
        self.found.tensor_attributes.update(operator_methods(graph.graph))
        self.found.refusals += self._cached.refusals()
        self._reads = []  # From here on, Dynamo reads for itself.
        return original(graph, *args, **kwargs)

    def _forget(self, start: int, source: Any, kind: str) -> None:
        self._reads[start:] = [r for r in self._reads[start:] if r.kind != kind or r.source != source]

    def _whole(self, variables: list[Any]) -> None:
        self._reads += [Read(variable.source, "KEYS") for variable in variables if variable.source]

    def _printed(self, variables: list[Any]) -> None:
        self._reads += [Read(variable.source, "PRINTED") for variable in variables if variable.source]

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
