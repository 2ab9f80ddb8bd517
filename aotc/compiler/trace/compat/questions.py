"""Notes what traced code asks of its tensors besides their dtype, device and shape.

Dynamo answers from the example, and an export keeps no sign of the question. Here each answer becomes an
assumption that a call must meet.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, VariableTracker

from aotc.compat.patches import Patch, around, patched
from aotc.compiler.graph import Graph
from aotc.compiler.trace.compat.container_questions import ContainerQuestions
from aotc.compiler.trace.compat.instructions import instruction_patches
from aotc.compiler.trace.errors import Refusal
from aotc.ir.plan import Assumption

_LAYOUT = {"stride", "is_contiguous", "dim_order"}
_AUTOGRAD = {"requires_grad", "grad", "grad_fn", "is_leaf", "retains_grad"}
# Nothing that a call could be checked for settles these.
_MEMORY = {
    "data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_set_to", "_base", "_is_view", "_version",
    "is_shared", "is_pinned", "is_inference", "is_neg", "is_conj", "storage_offset",
}  # fmt: skip
_KNOWN = frozenset(dir(torch.Tensor))


@dataclass
class Questions:
    """What a trace asked. `arguments` are the call's tensors, by name.

    `attributes` holds each attribute that was read with the argument that it was read from, or with `None`
    for another tensor. `refusals` say why no assumption can stand for an answer.
    """

    arguments: Mapping[str, torch.Tensor]
    containers: ContainerQuestions
    attributes: set[tuple[str | None, str]] = field(default_factory=set)
    compared: set[frozenset[str]] = field(default_factory=set)
    hashed: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)
    # For the id of each fake result of a `contiguous()` that had nothing to do: it, and what it was given.
    _stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def assumptions(self, graph: Graph) -> set[Assumption]:
        """What a call must be like for each answer to hold for it."""
        pairs = self.compared | set(map(frozenset, itertools.combinations(self.hashed, 2)))
        found = {Assumption("distinct", min(pair), max(pair)) for pair in pairs}
        for tensor, attribute in self.attributes:
            # What is true of a tensor that the code made may follow from any that it was given.
            sources = [tensor] if tensor else list(graph.inputs)
            if attribute in _LAYOUT:
                found |= graph.layouts_as_traced(sources if tensor else [*sources, *graph.weights])
            elif attribute in _AUTOGRAD:
                found |= {Assumption("unset", name, "requires_grad") for name in sources}
                found |= set() if tensor else {Assumption("no_grad")}
            elif tensor and attribute == "__class__":
                found.add(Assumption("class", tensor))
            elif tensor and attribute not in _KNOWN:
                found.add(Assumption("unset", tensor, attribute))
        return found | self.containers.assumptions

    def read(self, variable: VariableTracker, attribute: str) -> None:
        """Notes that the code read an attribute of what may be a tensor."""
        matters = attribute in _LAYOUT | _AUTOGRAD | _MEMORY | {"__class__"} or attribute not in _KNOWN
        if not matters or not _is_tensor(variable):
            return
        name = self._argument(variable)
        if attribute in _MEMORY:
            self.refusals.append(f"it reads a tensor's {attribute}, which a trace does not know")
        elif name or attribute in _LAYOUT or not variable.source:
            self.attributes.add((name, attribute))

    def compare(self, one: VariableTracker, other: VariableTracker) -> None:
        """Notes that the code asked whether two things, which may be tensors, are one object."""
        if not _is_tensor(one) or not _is_tensor(other) or _fake(one) is _fake(other):
            return
        names = self._argument(one), self._argument(other)
        if self._original(one) is self._original(other):
            self.refusals.append("it asks whether contiguous() made a copy")
        elif names[0] and names[1]:
            self.compared.add(frozenset((names[0], names[1])))
        elif (names[0] and other.source) or (names[1] and one.source):
            self.refusals.append("it asks whether an argument is one of the module's tensors")

    def hash(self, variable: VariableTracker) -> None:
        """Notes that the code took the `id` or hash of what may be a tensor."""
        if _is_tensor(variable) and (name := self._argument(variable)):
            self.hashed.add(name)

    def call(self, function: Any, args: list[VariableTracker]) -> None:
        """Notes a call of a builtin, or of a method through its class."""
        if not args:
            return
        self.containers.call(function, args)
        if function is operator.is_ or function is operator.is_not:
            self.compare(*args)
            self.containers.compare(*args)
        elif function is id:
            self.hash(args[0])
        elif function is type or (function is isinstance and _names_parameter(args[1])):
            self.read(args[0], "__class__")
        elif (function is getattr or function is hasattr) and args[1].is_python_constant():
            self.read(args[0], args[1].as_python_constant())
        elif getattr(function, "__objclass__", None) is torch._C.TensorBase:
            self.read(args[0], function.__name__)

    def contiguous(
        self, variable: VariableTracker, tx: Translator, *args: VariableTracker, **kwargs: VariableTracker
    ) -> VariableTracker:
        """Traces `contiguous()` even where it does nothing, as it may copy a tensor of another layout."""
        # Through an alias, or the export would take each later use of the tensor for a use of the result.
        alias = TorchInGraphFunctionVariable(torch.ops.aten.alias.default).call_function(tx, [variable], {})
        call = TorchInGraphFunctionVariable(torch.ops.aten.contiguous.default)
        result = call.call_function(tx, [alias], dict(zip(["memory_format"], args, strict=False)) | kwargs)
        if _fake(result) is _fake(alias):
            self._stand_ins[id(_fake(result))] = (_fake(result), self._original(variable))
        return result

    def _original(self, variable: VariableTracker) -> torch.Tensor:
        return self._stand_ins.get(id(_fake(variable)), (None, _fake(variable)))[1]

    def _argument(self, variable: VariableTracker) -> str | None:
        """The name of the argument that `variable` is, as it still is after `x.to(x.dtype)`."""
        fake = self._original(variable)
        for node in variable.as_proxy().node.graph.find_nodes(op="placeholder"):
            if node.meta.get("example_value") is fake and "grapharg" in node.meta:
                real = node.meta["grapharg"].example
                return next((name for name, tensor in self.arguments.items() if tensor is real), None)
        return None


@contextlib.contextmanager
def listening(questions: Questions) -> Iterator[None]:
    """Fills `questions` from whatever Dynamo traces meanwhile, and raises its first refusal."""
    with patched(_PATCHES, questions):
        # Dynamo may fail on the same question, with a reason that does not name it.
        try:
            yield
        finally:
            if refusals := questions.refusals + questions.containers.refusals:
                raise Refusal(refusals[0])


def _call_function(
    questions: Questions,
    original: Callable[..., None],
    tx: Translator,
    function: VariableTracker,
    args: list[VariableTracker],
    kwargs: object,
) -> None:
    # A builtin, or a method that is written in C, is held under one of these names.
    held = [getattr(function.realize(), name, None) for name in ("fn", "_fn", "value")]
    plain = next(filter(callable, held), None)
    if (answer := questions.containers.answer(tx, plain, args)) is not None:
        tx.push(answer)
    else:
        original(tx, function, questions.containers.arguments(tx, plain, args), kwargs)
        questions.call(plain, args)


def _call_method(
    questions: Questions,
    original: Callable[..., VariableTracker],
    variable: VariableTracker,
    tx: Translator,
    name: str,
    args: list[VariableTracker],
    kwargs: dict[str, VariableTracker],
) -> VariableTracker:
    if name == "contiguous":
        return questions.contiguous(variable, tx, *args, **kwargs)
    return original(variable, tx, name, args, kwargs)


def _hash(
    questions: Questions, original: Callable[..., object], variable: VariableTracker, *args: object
) -> object:
    questions.hash(variable)
    return original(variable, *args)


def _walk(
    questions: Questions, handler: Callable[..., None], tx: Translator, instruction: Instruction
) -> None:
    tx.push(questions.containers.walked(tx, tx.pop()))
    handler(tx, instruction)


def _load(
    questions: Questions, handler: Callable[..., None], tx: Translator, instruction: Instruction
) -> None:
    questions.read(tx.stack[-1].realize(), instruction.argval)
    questions.containers.read(tx.stack[-1], instruction.argval)
    handler(tx, instruction)


def _compare(
    questions: Questions, handler: Callable[..., None], tx: Translator, instruction: Instruction
) -> None:
    operands = tx.stack[-2:]
    handler(tx, instruction)
    questions.compare(*operands)
    questions.containers.compare(*operands)


_FROM_THE_EXAMPLE = "Dynamo answers from the example, and an export keeps no sign of the question"
_PATCHES = (
    Patch(
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
        _FROM_THE_EXAMPLE,
        around(_call_function),
    ),
    Patch(
        "torch._dynamo.variables:TensorVariable.call_method",
        "Dynamo drops a `contiguous()` that has nothing to do for the example",
        around(_call_method),
    ),
    Patch(
        "torch._dynamo.variables:TensorVariable.tp_hash_impl",
        "a set or dict of tensors asks which of them are one object",
        around(_hash),
        other_names=("hash_impl", "get_python_hash"),
    ),
    *instruction_patches("LOAD_ATTR|LOAD_METHOD", _FROM_THE_EXAMPLE, _load),
    *instruction_patches("IS_OP", _FROM_THE_EXAMPLE, _compare),
    *instruction_patches(
        "GET_ITER|GET_YIELD_FROM_ITER|UNPACK_SEQUENCE|UNPACK_EX|LIST_EXTEND",
        "Dynamo walks a set in an order of its own",
        _walk,
    ),
)


def _is_tensor(variable: VariableTracker) -> bool:
    """Whether Dynamo has looked at this value, and found a tensor."""
    return variable.is_realized() and type(variable.realize()) is TensorVariable


def _fake(variable: VariableTracker) -> torch.Tensor:
    return variable.as_proxy().node.meta["example_value"]


def _names_parameter(classes: VariableTracker) -> bool:
    named = classes.as_python_constant() if classes.is_python_constant() else ()
    listed = named if isinstance(named, tuple) else getattr(named, "__args__", (named,))
    return torch.nn.Parameter in listed and torch.Tensor not in listed
