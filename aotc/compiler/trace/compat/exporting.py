"""The patches of every export, which also keep what Dynamo learned and `torch.export` leaves out."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import DebuggingVariable

from aotc.compat.patches import Patch, around, patched, returning, value
from aotc.compiler.trace.compat.quick_sizes import QUICK_SIZES

# transformers, and the `kernels` package that it uses if present, keep state in globals and put it back.
_RESTORED_GLOBALS = ("G['__import_transformers", "G['__import_kernels_dot__internals")
_MODEL_ERRORS = ("Observed exception", "Assertion failed on symbolic", "Data-dependent assertion failed")


@dataclass
class Notes:
    """The code objects that a trace ran, and what they did besides computing a result."""

    code: list[CodeType] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)


@contextlib.contextmanager
def exporting() -> Iterator[Notes]:
    """Patches Dynamo for the export inside, and takes notes on it."""
    notes = Notes()
    with patched(_PATCHES), patched(QUICK_SIZES), patched(_NOTE_TAKERS, notes):
        yield notes


def fails_eagerly(error: Exception) -> bool:
    """Whether the code would have raised had it been run, so that the tracer is not the cause of `error`."""
    return isinstance(error, TorchRuntimeError | AssertionError) or str(error).lstrip().startswith(
        _MODEL_ERRORS
    )


def _wrap_numpy(wrap: Callable[..., object], builder: VariableBuilder, number: object) -> object:
    if type(number).__module__ != "numpy" or not isinstance(number, numbers.Real):
        return wrap(builder, number)
    builder.install_guards(GuardBuilder.ID_MATCH)
    return ConstantVariable.create(int(number) if isinstance(number, numbers.Integral) else float(number))


def _unless_weight(clone: Callable[..., object], value: object, *args: object) -> object:
    return value if isinstance(value, torch.nn.Parameter) else clone(value, *args)


def _on_copies(compute: Callable[..., object], variable: Any) -> object:
    """Gives Dynamo its copies of the weights when it does run operators, which may write to them."""
    values = variable.proxy.tracer.real_value_cache
    values |= {n: each.detach().clone() for n, each in values.items() if isinstance(each, torch.nn.Parameter)}
    return compute(variable)


def _finish(
    notes: Notes, original: Callable[..., object], graph: OutputGraph, *args: object, **kwargs: object
) -> object:
    notes.code = list(graph.tracing_context.traced_code)
    notes.effects += dropped_effects(graph)
    return original(graph, *args, **kwargs)


def _log(notes: Notes, original: Callable[..., object], variable: DebuggingVariable, *args: object) -> object:
    if variable.value is print:
        notes.effects.append("it calls print")
    return original(variable, *args)


def dropped_effects(graph: OutputGraph) -> Iterator[str]:
    """What the code does besides computing its result. An export drops all that, with at most a warning."""
    if graph.random_calls:
        yield "it calls Python's random"
    for variable in graph.side_effects._get_modified_vars():
        name = variable.source.name if variable.source else ""
        if not name or name.startswith(_RESTORED_GLOBALS) or name.endswith("_buffers_set"):
            continue
        # A new tensor that is named after its origin, as `self.weight.T` is.
        if variable.is_tensor() and variable not in graph.side_effects.store_attr_mutations:
            continue
        if name.endswith("._buffers") and _same_tensors(variable):
            continue
        changed = list(graph.side_effects.store_attr_mutations.get(variable, ()))
        words = re.findall(r"\w+", name)
        what = "a buffer" if name.endswith("._buffers") else (changed or words)[-1]
        yield f"it changes Python state ({what})"


def _same_tensors(buffers: Any) -> bool:
    """Whether each buffer is still the same tensor, as it is after `self.total += x`."""

    def fakes(items: Any) -> list[int]:
        return [id(v.as_proxy().node.meta["example_value"]) if v.is_tensor() else 0 for v in items.values()]

    return fakes(buffers.items) == fakes(buffers.original_items)


_CHECKED_ONCE = "Dynamo spends an eighth of a trace on making its guards quick, and they are checked once"
_COPIES = "an export copies each weight twice, in case a function with a constant result should need it"
_PATCHES = (
    Patch("torch._dynamo.variables.builder:_clone_input", _COPIES, around(_unless_weight)),
    Patch("torch._dynamo.variables:TensorVariable.get_real_value", _COPIES, around(_on_copies)),
    Patch(
        "torch._dynamo.variables.builder:VariableBuilder._wrap",
        "an export loses the value of a NumPy scalar, such as `self.scale = np.sqrt(8)`",
        around(_wrap_numpy),
    ),
    Patch(
        "torch._dynamo.variables:TensorVariable.method_attr_data",
        "an export loses the value of `weight.data`",
        value(lambda tensor, tx: tensor.call_method(tx, "detach", [], {})),
    ),
    Patch(
        "torch.fx:GraphModule.print_readable",
        "Dynamo prints the graph for a log that is off, which is slow for dynamic sizes",
        returning(""),
    ),
    Patch("torch._dynamo.guards:PyExprCSEPass.count", _CHECKED_ONCE, returning(None)),
    Patch(
        "torch._dynamo.guards:PyExprCSEPass.replace",
        _CHECKED_ONCE,
        value(lambda self, expression: ([], expression)),
    ),
)
_NOTE_TAKERS = (
    Patch(
        "torch._dynamo.output_graph:OutputGraph.compile_subgraph",
        "an export says neither which code it ran nor which side effects it dropped",
        around(_finish),
    ),
    Patch(
        "torch._dynamo.variables.misc:DebuggingVariable.call_function",
        "an export drops a call of print without a word",
        around(_log),
    ),
)
_SHORTCUTS = "outside a trace, transformers takes shortcuts that depend on the values in a mask"
# For an eager run that is to be compared with a trace.
AS_IF_TRACING = (
    Patch("torch.compiler:is_compiling", _SHORTCUTS, returning(True)),
    Patch("torch.compiler:is_exporting", _SHORTCUTS, returning(True)),
)
