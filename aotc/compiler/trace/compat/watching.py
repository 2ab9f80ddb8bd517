"""Notes all that Dynamo reads while it traces a user's module.

Dynamo's guards would not do. It installs none on the standard library, on an attribute that is missing or on
what it takes for a constant, and it guards all the keys of some dicts when one was looked up.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import (
    ConstDictKeySource,
    DictGetItemSource,
    GlobalSource,
    is_from_skip_guard_source,
)
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    TorchInGraphFunctionVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch import tracing_state_functions
from torch._guards import Source

from aotc.compat.patches import Patch, around, patched
from aotc.compiler.trace.compat.cached_calls import CachedCalls, cached_function
from aotc.compiler.trace.compat.callees import asks_the_process, is_salted, operator_methods, plain_function
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.compat.records import Read, Reads
from aotc.modules.modes import CALL_MODES, QUESTIONS, torch_function
from aotc.modules.values import CONTAINERS, is_library, is_users

# These keep code for compilers that gives what their eager code gives, and Dynamo cannot trace the latter.
_MADE_FOR_COMPILERS = ("transformers", "kernels", "einops")


@contextlib.contextmanager
def watching() -> Iterator[Reads]:
    """Notes what the export inside reads."""
    watcher = _Watcher()
    with patched(_PATCHES, watcher):
        yield watcher.found


def is_unguarded(source: Source) -> bool:
    """Whether Dynamo installs no guard on this source, as on the code of the standard library."""
    return is_from_skip_guard_source(source)


def _is_made_for_compilers(names: dict[str, Any]) -> bool:
    """Whether these are the globals of a package whose branches for a compiler are taken on trust."""
    return (names.get("__name__") or "").partition(".")[0] in _MADE_FOR_COMPILERS


class _Watcher:
    """Each public method stands around one of Dynamo's, which it is given first."""

    def __init__(self) -> None:
        self.found = Reads()
        self._reads = self.found.reads
        self._subclassed_dicts: set[Source] = set()
        self._containers: dict[str, object] = {}
        self._cached = CachedCalls()
        # An export turns these off while it runs.
        self._switches = {id(each): each.enabled for each in (torch.backends.cudnn, torch.backends.mkldnn)}
        self._questions = {id(function): name for name in QUESTIONS if (function := torch_function(name))}

    def build(self, original: Callable[..., Any], builder: VariableBuilder, value: object) -> Any:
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
                self._forget_keys(start, source)
        if variable.is_realized() and variable.source and variable.source.name != source.name:
            self._reads.append(Read(source, "SAME", variable.source))
        return variable

    def make_guard(self, original: Callable[..., Any], source: Any, function: Any) -> Any:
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

    def contains(
        self,
        original: Callable[..., Any],
        table: ConstDictVariable,
        tx: Translator,
        key: Any,
        **options: object,
    ) -> None:
        start = len(self._reads)
        original(table, tx, key, **options)
        self._forget(start, table.source, "DICT_KEYS_MATCH")
        # torch 2.16 passes the key in a wrapper, and older ones in a list.
        self._look_up(table, key[0] if isinstance(key, list | tuple) else key.vt)

    def get_item(
        self, original: Callable[..., Any], table: ConstDictVariable, tx: Translator, key: VariableTracker
    ) -> Any:
        self._look_up(table, key)
        return original(table, tx, key)

    def load_attribute(self, original: Callable[..., Any], tx: Translator, name: str) -> None:
        owner = tx.stack[-1].realize()
        self._attribute(owner, name, "ATTRIBUTE")
        original(tx, name)
        enabled = self._switches.get(id(getattr(owner, "value", None))) if name == "enabled" else None
        if enabled is not None and not is_library(tx.f_globals.get("__name__")):
            tx.stack[-1] = ConstantVariable.create(enabled)

    def find_global(self, original: Callable[..., Any], tx: Translator, name: str) -> Any:
        names = tx.f_globals
        module = sys.modules.get(names.get("__name__", ""))
        if module and vars(module) is names and symbolic_convert._import_module(module.__name__) is module:
            return original(tx, name)
        # Dynamo would name the first module that it met under this name, though a file was imported afresh.
        source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", names))
        return names, VariableBuilder(tx, source)(names), DictGetItemSource(source, name)

    def compare_identity(
        self, original: Callable[..., Any], tx: Translator, instruction: Instruction
    ) -> None:
        one, other = (variable.source for variable in tx.stack[-2:])
        if one and other:
            self._reads.append(Read(one, "IS", other))
        original(tx, instruction)
        # Dynamo takes a tuple that it has from two places for two tuples.
        if one and other and {one.name, other.name} <= self._containers.keys():
            is_same = self._containers[one.name] is self._containers[other.name]
            tx.stack[-1] = ConstantVariable.create(is_same != bool(instruction.arg))

    def use_whole(self, original: Callable[..., Any], tx: Translator, instruction: Instruction) -> None:
        self._whole(tx.stack[-2 if instruction.opname == "COMPARE_OP" else -1 :])
        if instruction.opname == "FORMAT_VALUE":
            self._printed(tx.stack[-1:])
        original(tx, instruction)

    def call(
        self,
        original: Callable[..., Any],
        tx: Translator,
        callee: Any,
        args: list[VariableTracker],
        kwargs: dict[str, VariableTracker],
    ) -> None:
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

    def finish(
        self, original: Callable[..., Any], graph: OutputGraph, *args: object, **kwargs: object
    ) -> Any:
        self._reads += [Read(source, "DICT_KEYS_MATCH") for source in graph.guard_on_key_order]
        graph.guard_on_key_order.update(self._subclassed_dicts)
        self.found.scope |= graph.global_scope
        self.found.tensor_attributes.update(operator_methods(graph.graph))
        self.found.refusals += self._cached.refusals()
        self._reads = []  # From here on, Dynamo reads for itself.
        return original(graph, *args, **kwargs)

    def _forget(self, start: int, source: Source | None, kind: str) -> None:
        self._reads[start:] = [r for r in self._reads[start:] if r.kind != kind or r.source != source]

    def _forget_keys(self, start: int, table: Source) -> None:
        """Dynamo reads each key of a subclass to hash it. What the code asks of them is noted later."""
        strings = [r.source for r in self._reads[start:] if r.kind == "VALUE" and type(r.detail) is str]
        keys = {each for each in strings if isinstance(each, ConstDictKeySource) and each.base == table}
        self._reads[start:] = [r for r in self._reads[start:] if r.source not in keys]

    def _whole(self, variables: list[VariableTracker]) -> None:
        self._reads += [Read(variable.source, "KEYS") for variable in variables if variable.source]

    def _printed(self, variables: list[VariableTracker]) -> None:
        self._reads += [Read(variable.source, "PRINTED") for variable in variables if variable.source]

    def _look_up(self, table: ConstDictVariable, key: VariableTracker) -> None:
        if table.source and key.is_python_constant():
            self._reads.append(Read(table.source, "KEY", key.as_python_constant()))
        elif table.source:
            self._reads.append(Read(table.source, "DICT_KEYS_MATCH"))

    def _attribute(self, owner: VariableTracker, name: str, kind: str) -> None:
        owner = owner.realize()
        if owner.source:
            self._reads.append(Read(owner.source, kind, name))
        if owner.is_tensor():
            self.found.tensor_attributes.add(name)
        elif isinstance(owner, UserDefinedClassVariable):
            self.found.inherited.append((owner.value, name))
        elif isinstance(owner, UserDefinedObjectVariable):
            self.found.inherited.append((type(owner.value), name))

    def _ask(self, name: str, args: list[VariableTracker], kwargs: dict[str, VariableTracker]) -> None:
        given = [("", arg) for arg in args] + [(f"{key}=", arg) for key, arg in kwargs.items()]
        values = [(key, arg.as_python_constant() if arg.is_python_constant() else arg) for key, arg in given]
        if all(value is None or type(value) in (bool, int, str) for _, value in values):
            self.found.questions.add(f"torch.{name}({', '.join(f'{key}{value!r}' for key, value in values)})")
        else:
            self.found.refusals.append(f"it asks torch for {name}() of an object, which cannot be checked")


_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_ONE_KEY = "Dynamo may guard all the keys of a dict, or none, when one was looked up"
_PATCHES = (
    Patch(
        "torch._dynamo.variables.builder:VariableBuilder.__call__",
        "every value that a trace takes from outside comes through here",
        around(_Watcher.build),
    ),
    Patch(
        "torch._guards:Source.make_guard",
        "a guard says what was asked of a value, even one that is never installed",
        around(_Watcher.make_guard),
    ),
    Patch(
        "torch._dynamo.variables:ConstDictVariable.install_dict_contains_guard",
        _ONE_KEY,
        around(_Watcher.contains),
    ),
    Patch(
        "torch._dynamo.variables:ConstDictVariable.getitem_const_raise_exception_if_absent",
        _ONE_KEY,
        around(_Watcher.get_item),
    ),
    Patch(
        f"{_TRANSLATOR}._load_attr",
        "Dynamo installs no guard on an attribute that is missing, or that it takes for a constant",
        around(_Watcher.load_attribute),
    ),
    Patch(
        f"{_TRANSLATOR}.call_function",
        "Dynamo answers some calls from the state of this process, and runs others without looking inside",
        around(_Watcher.call),
    ),
    Patch(
        "torch._dynamo.symbolic_convert:InliningInstructionTranslator.get_globals_source_and_value",
        "Dynamo takes a file that was imported afresh for the first module of that name",
        around(_Watcher.find_global),
    ),
    Patch(
        "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
        "the trace ends here, and what Dynamo reads later is not the module's doing",
        around(_Watcher.finish),
    ),
    *instruction_patches("IS_OP", "Dynamo installs no guard for `is`", _Watcher.compare_identity),
    *instruction_patches(
        "IF_TRUE|IF_FALSE|UNARY_NOT|COMPARE_OP|FORMAT_VALUE|DICT_MERGE|DICT_UPDATE",
        "these depend on all of a dict, and some versions of Dynamo install no guard for them",
        _Watcher.use_whole,
    ),
)
