"""Searches a module from the top for the largest parts that are to be compiled and that trace."""

import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.texts import hide_texts
from aotc.compiler.trace.variants import Variants, trace_variants
from aotc.events import Progress
from aotc.frontend.module.dimensions import with_inner_dims
from aotc.frontend.module.recording import Invocation, Recording, record
from aotc.ir.plan import Const, operands, tensors_read, writes
from aotc.modules.facts import read_fact
from aotc.modules.marks import COMPILABLE, EAGER, class_mark, marked_functions
from aotc.modules.modes import DEFAULT_DTYPE
from aotc.modules.signature import forward_of
from aotc.modules.watch import Watch
from aotc.recipes.recipe import Recipe


@dataclass
class Part:
    """One program, and the places that it serves: paths of submodules, or `module:name` of a function."""

    target: Any
    places: list[str]
    calls: set[str]
    variants: Variants
    facts: dict[str, Any]


@dataclass(frozen=True)
class Left:
    """A part that stays in Python."""

    place: str
    where: str
    reason: str


@dataclass
class Search:
    """Finds the `parts` of `root`, and what is `left`. `examples` are the `calls`, as traced."""

    root: Any
    calls: Sequence[Invocation]
    examples: Sequence[Example | TraceError]
    recipe: Recipe
    device: torch.device
    progress: Progress
    parts: list[Part] = field(default_factory=list)
    left: list[Left] = field(default_factory=list)
    _seen: set[Any] = field(default_factory=set)

    def run(self) -> None:
        """Fills `parts` and `left`."""
        if not isinstance(self.root, torch.nn.Module):
            self._attempt("", self.root)
            return
        functions = (
            [f for f in self._recording if inspect.isfunction(f)] if marked_functions(COMPILABLE) else []
        )
        marked = functions or any(self._mark(module) == COMPILABLE for module in self.root.modules())
        self._visit("", self.root, wanted=not marked)
        # If the whole model is one program, nothing is left to call them from Python.
        for function in [] if any(part.target is self.root for part in self.parts) else functions:
            self._attempt(f"{function.__module__}:{function.__qualname__}", function)

    @cached_property
    def _recording(self) -> Recording:
        return record(self.root, self.calls)

    def _mark(self, module: torch.nn.Module) -> str | None:
        classes = type(module).__mro__
        names = {name for cls in classes for name in (cls.__name__, f"{cls.__module__}.{cls.__qualname__}")}
        if names.intersection(self.recipe.eager):
            return EAGER
        return COMPILABLE if names.intersection(self.recipe.compilable) else class_mark(type(module))

    def _visit(self, path: str, module: torch.nn.Module, wanted: bool) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        mark = self._mark(module)
        if mark == EAGER:
            self._leave(path, module, TraceError("it is marked eager"))
        wanted = mark == COMPILABLE or (wanted and mark != EAGER)
        # An activation of torch's, alone, runs no faster compiled.
        trivial = (
            path and not mark and type(module).__module__.startswith("torch.") and not [*module.parameters()]
        )
        if wanted and not trivial and (not path or module in self._recording) and self._attempt(path, module):
            return
        for name, child in module.named_children():
            self._visit(f"{path}.{name}" if path else name, child, wanted)

    def _attempt(self, place: str, target: object) -> bool:
        try:
            self._check_allowed(target)
            examples = self._examples(target)
            calls = {
                f"{e.form}{[(tuple(t.shape), sorted(e.dynamic[n])) for n, t in e.tensors.items()]}"
                for e in examples
            }
            if twin := next((part for part in self.parts if _serves(part, target, calls)), None):
                twin.places.append(place)
            else:
                self.progress.stage(f"tracing {place or _name(target)}")
                self.parts.append(self._trace(place, target, examples, calls))
        except TraceError as error:
            self._leave(place, target, error)
            return False
        return True

    def _check_allowed(self, target: object) -> None:
        if not isinstance(target, torch.nn.Module):
            return
        if inner := next((name for name, m in target.named_modules() if self._mark(m) == EAGER), None):
            raise TraceError(f"it holds {inner}, which is marked eager")
        parameters = inspect.signature(target.forward).parameters
        if self._generates and not {"past_key_values", "layer_past", "cache_params"}.isdisjoint(parameters):
            raise TraceError("generate gives it a KV cache")

    @property
    def _generates(self) -> bool:
        return hasattr(self.root, "generate") and hasattr(self.root, "generation_config")

    def _examples(self, target: object) -> list[Example]:
        calls = self.examples if target is self.root else self._recording[target]
        for call in calls:
            if isinstance(call, TraceError):
                raise call
        examples = [call for call in calls if isinstance(call, Example)]
        if target is self.root and isinstance(target, torch.nn.Module):
            return examples
        return [with_inner_dims(e, target, self.examples, self._generates) for e in examples]

    def _trace(self, place: str, target: object, examples: list[Example], calls: set[str]) -> Part:
        variants = trace_variants(target, examples, self.device, self.recipe.batch_sizes)
        ran = {code for export in variants.exports for code in export.code}
        for function in marked_functions(EAGER):
            if function.__code__ in ran:
                where = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
                raise TraceError(f"it calls {function.__qualname__}, which is marked eager", where)
        facts = {fact for export in variants.exports for fact in export.facts}
        if any(map(_follows_default_dtype, variants.graphs)):
            facts.add(DEFAULT_DTYPE)
        watch = Watch()
        values = _read(sorted(facts), target, watch)
        hide_texts(variants, target, watch.strings)
        return Part(target, [place], calls, variants, values)

    def _leave(self, place: str, target: object, error: TraceError) -> None:
        code = getattr(inspect.unwrap(forward_of(target)), "__code__", None)
        where = error.where or (f"{code.co_filename}:{code.co_firstlineno}" if code else "")
        self.left.append(Left(place or _name(target), where, error.reason))


def _name(target: object) -> str:
    return getattr(target, "__qualname__", type(target).__qualname__)


def _serves(part: Part, target: object, calls: set[str]) -> bool:
    """Whether `target` is another instance for which the trace of `part` holds."""
    if type(target) is not type(part.target) or inspect.isfunction(target) or not calls <= part.calls:
        return False
    return repr(_read(part.facts, target, Watch())) == repr(part.facts)


@torch.no_grad()
def _read(facts: Iterable[str], target: object, watch: Watch) -> dict[str, Any]:
    """What each fact is, in the mode of a trace."""
    return {fact: read_fact(fact, target, watch) for fact in facts}


def _follows_default_dtype(graph: Graph) -> bool:
    """Whether a floating-point tensor may have its dtype from torch's default, and not from a tensor."""

    def floats(names: Iterable[str]) -> bool:
        return any(n in graph.types and re.search("float|complex", graph.types[n].dtype) for n in names)

    # Under another default, the trace has been given each such dtype.
    is_usual = torch.get_default_dtype() == torch.float32
    for op in graph.ops():
        is_stated = is_usual and any(isinstance(arg, Const) and arg.kind == "dtype" for arg in operands(op))
        if floats(writes(op)) and not floats(tensors_read(op)) and not is_stated:
            return True
    return floats(name for name, weight in graph.weights.items() if weight.stored)
