"""Searches down from the outermost calls for the largest parts that are to be compiled and that trace."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from aotc.compiler.graph import Graph
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.dynamo import with_gradients
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.texts import hide_texts
from aotc.compiler.trace.variants import Variants, trace_variants
from aotc.events import Progress
from aotc.frontend.module.coverage import Left
from aotc.frontend.module.dimensions import with_inner_dims, with_listed_dims
from aotc.frontend.module.generating import STACK_REASON, is_stack, trace_part
from aotc.frontend.module.recording import Recording, example_of, record
from aotc.ir.plan import Const, operands, tensors_read, writes
from aotc.modules.caches import generating_modules
from aotc.modules.facts import read_fact
from aotc.modules.holders import is_trivial, places_in
from aotc.modules.marks import COMPILABLE, EAGER, class_mark, class_names, marked_functions
from aotc.modules.modes import DEFAULT_DTYPE, GRAD_ENABLED
from aotc.modules.signature import forward_of
from aotc.modules.subject import Subject
from aotc.modules.watch import Watch
from aotc.recipes.recipe import Recipe

_MARKED_EAGER = "it is marked eager"


@dataclass
class Part:
    """One program, and the places that it serves: paths of submodules, or `module:name` of a function."""

    target: Any
    places: list[str]
    calls: set[str]
    variants: Variants
    facts: dict[str, Any]


@dataclass
class Search:
    """Finds the `parts` of a subject, the modules and functions that they serve, and what is `left`."""

    subject: Subject
    recipe: Recipe
    progress: Progress
    parts: list[Part] = field(default_factory=list)
    compiled: set[Any] = field(default_factory=set)
    left: dict[Any, Left] = field(default_factory=dict)
    _seen: set[Any] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.root, self.device = self.subject.root, self.subject.device

    def run(self) -> None:
        """Fills `parts`, `compiled` and `left`."""
        if not self.subject.recorded:
            self._visit(self.root)
        for target in [] if self.is_whole else self.places:
            self._visit(target)

    @property
    def is_whole(self) -> bool:
        """Whether the examples go to one program, so that the model need not be run to see inside it."""
        return not self.subject.recorded and self.root in self.compiled

    @cached_property
    def recording(self) -> Recording:
        """What happens inside the subject's calls."""
        return record(self.subject)

    @cached_property
    def examples(self) -> list[Example | TraceError]:
        """The outermost calls, as they are traced."""
        with torch.no_grad():
            found = [example_of(self.subject.target(c), c.args, c.kwargs) for c in self.subject.calls]
        return [with_listed_dims(e, self.subject.dynamic) if isinstance(e, Example) else e for e in found]

    @cached_property
    def places(self) -> dict[Any, str]:
        """The place of each module, and of each marked function that is called."""
        places = {target: place for place, target in places_in(self.root).items()}
        return {f: f"{f.__module__}:{f.__qualname__}" for f in self._functions} | places | {self.root: ""}

    @cached_property
    def _functions(self) -> list[Any]:
        is_asked = isinstance(self.root, torch.nn.Module) and marked_functions(COMPILABLE)
        return [target for target in self.recording.calls if inspect.isfunction(target)] if is_asked else []

    @cached_property
    def _unwanted(self) -> dict[Any, str | None]:
        """For each module, why the marks keep it from being compiled, if they do."""
        found: dict[Any, str | None] = {}

        def descend(module: torch.nn.Module, reason: str | None) -> None:
            mark = self._mark(module)
            found[module] = _MARKED_EAGER if mark == EAGER else None if mark else reason
            for child in module.children():
                if child not in found:
                    descend(child, "it is inside an eager part" if mark == EAGER else found[module])

        if isinstance(self.root, torch.nn.Module):
            marked = self._functions or any(self._mark(m) == COMPILABLE for m in self.root.modules())
            descend(self.root, "only what is marked compilable is compiled" if marked else None)
        return found

    def _mark(self, module: torch.nn.Module) -> str | None:
        names = class_names(module)
        if names.intersection(self.recipe.eager):
            return EAGER
        return COMPILABLE if names.intersection(self.recipe.compilable) else class_mark(type(module))

    def _is_given(self, target: object) -> bool:
        return target is self.root and not self.subject.recorded

    def _visit(self, target: Any) -> None:
        """Compiles or leaves `target`, if Python still calls it once its callers have had their turn."""
        if target in self._seen:
            return
        self._seen.add(target)
        if not self._is_given(target):
            for caller in dict.fromkeys(c for s in self.recording.calls.get(target, ()) for c in s.callers):
                self._visit(caller)
            if not self.recording.uncompiled(target, self.compiled):
                return
        place = self.places[target]
        if reason := self._unwanted.get(target):
            if reason == _MARKED_EAGER:
                self._leave(place, target, TraceError(reason))
            else:
                self.left[target] = Left(place or _name(target), "", reason, failed=False)
        elif place and is_trivial(target) and not self._mark(target):
            reason = "a layer of torch's with no weights runs no faster compiled alone"
            self.left[target] = Left(place, "", reason, failed=False)
        elif is_stack(self.root, target):
            self.left[target] = Left(place or _name(target), "", STACK_REASON, failed=False)
        elif self._attempt(place, target):
            self.compiled.add(target)

    def _attempt(self, place: str, target: object) -> bool:
        try:
            self._check_allowed(target)
            examples = self._examples(target)
            calls = {
                f"{e.form}{[(tuple(t.shape), sorted(e.dynamic[n])) for n, t in e.tensors.items()]}"
                for e in examples
            }
            for grad in (False, True):
                part = next((each for each in self.parts if _serves(each, target, calls, grad)), None)
                if part is None:
                    self.progress.stage(f"tracing {place or _name(target)}")
                    self.parts.append(part := self._trace(target, examples, calls, grad))
                part.places += [place] if place not in part.places else []
                # A forward that asks for the mode needs a second program for calls outside no_grad.
                if GRAD_ENABLED not in part.facts or not self._is_called_with_grad(target):
                    break
        except TraceError as error:
            self._leave(place, target, error)
            return False
        return True

    def _is_called_with_grad(self, target: object) -> bool:
        return self.subject.recorded and any(s.outermost.modes.grad for s in self.recording.calls[target])

    def _check_allowed(self, target: object) -> None:
        if not isinstance(target, torch.nn.Module):
            return
        if inner := next((name for name, m in target.named_modules() if self._mark(m) == EAGER), None):
            raise TraceError(f"it holds {inner}, which is marked eager")
        if elsewhere := {each.device for each in target.parameters() if not each.is_meta} - {self.device}:
            raise TraceError(
                f"it has weights on {min(map(str, elsewhere))}, and the bundle is for {self.device}"
            )

    @cached_property
    def _generates(self) -> bool:
        return bool(generating_modules(self.places))

    def _examples(self, target: object) -> list[Example]:
        seen = [] if self._is_given(target) else self.recording.uncompiled(target, self.compiled)
        calls = [(each.example, bool(each.callers)) for each in seen] or [(e, False) for e in self.examples]
        examples = []
        for example, is_inner in calls:
            if isinstance(example, TraceError):
                raise example
            if is_inner or inspect.isfunction(target):
                examples.append(with_inner_dims(example, target, self.examples, self._generates))
            else:
                examples.append(with_listed_dims(example, self.subject.dynamic))
        return examples

    def _trace(self, target: object, examples: list[Example], calls: set[str], grad: bool) -> Part:
        trace = partial(trace_variants, target, device=self.device, batch_sizes=self.recipe.batch_sizes)
        with with_gradients(grad):
            variants = trace_part(self.root, target, examples, trace, self.recipe.batch_sizes)
        facts = {fact for export in variants.exports for fact in export.facts}
        if any(map(_follows_default_dtype, variants.graphs)):
            facts.add(DEFAULT_DTYPE)
        watch = Watch()
        values = _read(sorted(facts), target, watch, grad)
        hide_texts(variants, target, watch.strings)
        return Part(target, [], calls, variants, values)

    def _leave(self, place: str, target: object, error: TraceError) -> None:
        code = getattr(inspect.unwrap(forward_of(target)), "__code__", None)
        where = error.where or (f"{code.co_filename}:{code.co_firstlineno}" if code else "")
        self.left[target] = Left(place or _name(target), where, error.reason)


def _name(target: object) -> str:
    return getattr(target, "__qualname__", type(target).__qualname__)


def _serves(part: Part, target: object, calls: set[str], grad: bool) -> bool:
    """Whether `target` is another instance for which the trace of `part` holds."""
    if type(target) is not type(part.target) or inspect.isfunction(target) or not calls <= part.calls:
        return False
    return repr(_read(part.facts, target, Watch(), grad)) == repr(part.facts)


def _read(facts: Iterable[str], target: object, watch: Watch, grad: bool) -> dict[str, Any]:
    """What each fact is, in the mode of a trace."""
    with torch.set_grad_enabled(grad):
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
