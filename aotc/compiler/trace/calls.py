"""Traces one call of a module or function, whatever containers hold its arguments and results."""

import contextlib
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from aotc.compat.patches import patched
from aotc.compiler.graph import Graph
from aotc.compiler.trace.aliasing import share_as_eager
from aotc.compiler.trace.branches import each_path, merge_paths
from aotc.compiler.trace.compat.checkpoints import PLAIN_CHECKPOINTS
from aotc.compiler.trace.compat.container_classes import NOTING_CLASSES, ContainerClasses
from aotc.compiler.trace.compat.container_questions import ContainerQuestions
from aotc.compiler.trace.compat.flags import TRYING_FLAGS, Flag, Flags, Place
from aotc.compiler.trace.compat.questions import Questions, listening
from aotc.compiler.trace.compat.scalars import python_arithmetic
from aotc.compiler.trace.compat.size_questions import size_questions
from aotc.compiler.trace.convert import convert
from aotc.compiler.trace.dynamo import Export
from aotc.compiler.trace.errors import Refusal, TraceError
from aotc.compiler.trace.flat_call import EqualSizes, FlatCall, container_places, with_results
from aotc.compiler.trace.number_guards import guard_numbers
from aotc.compiler.trace.ones import admit_ones
from aotc.compiler.trace.reads.export import export_watched
from aotc.compiler.trace.sizes import Shapes, sizes_of
from aotc.ir.expr import Expr, evaluate
from aotc.ir.plan import Arg, Ref, Return, Sym, map_leaves
from aotc.modules.containers import describe, literal
from aotc.modules.layouts import dense_strides, memory_order
from aotc.modules.marks import EAGER, marked_functions
from aotc.modules.signature import Signature, forward_of


@dataclass(frozen=True)
class Example:
    """A call: a pattern for each argument, the tensors that the patterns name, and their dynamic dimensions.

    `positional` and `keywords` are the arguments that were passed, and how. The rest took their defaults.
    `orders` has the `memory_order` of each tensor that is not contiguous. `repeats` names, for a tensor that
    was passed more than once, its first place. `numbers` has the value of each number that is an input.

    A `dynamic` dimension is meant to vary. A `tried` one is left free too, as any may be but those of the
    tensors whose paths the user `listed`.
    """

    arguments: dict[str, Arg]
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    tensors: dict[str, torch.Tensor]
    paths: dict[str, str]
    dynamic: dict[str, frozenset[int]]
    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)
    repeats: dict[str, str] = field(default_factory=dict)
    listed: frozenset[str] = frozenset()
    tried: dict[str, frozenset[int]] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)

    @property
    def shapes(self) -> Shapes:
        """The shape of each tensor."""
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    @property
    def form(self) -> str:
        """Equal for calls that differ only in their tensors' sizes and their `numbers`."""
        return repr((self.arguments, [(t.dtype, t.dim(), t.device.type) for t in self.tensors.values()]))

    @property
    def passed(self) -> dict[str, Arg]:
        """The patterns of the arguments that were passed, in the order in which they were."""
        return {name: self.arguments[name] for name in (*self.positional, *self.keywords)}

    def resized(self, shapes: Mapping[str, Sequence[int]]) -> "Example":
        """This call with blank tensors of other shapes. A trace never reads their values."""
        tensors = {
            name: tensor.new_empty_strided(
                shapes[name], dense_strides(shapes[name], self.orders.get(name, ()))
            )
            for name, tensor in self.tensors.items()
        }
        return replace(self, tensors=tensors)

    def with_constants(self) -> "Example":
        """This call with none of its numbers as an input."""

        def pinned(arg: Arg) -> Arg:
            return literal(evaluate(arg.expr, self.numbers)) if isinstance(arg, Sym) else arg

        arguments = {name: map_leaves(pattern, pinned) for name, pattern in self.arguments.items()}
        return replace(self, arguments=arguments, numbers={})

    def merged(self, same: Mapping[str, str]) -> "Example":
        """This call with each tensor that is a key of `same` replaced by the one that its value names."""

        def kept(arg: Arg) -> Arg:
            return Ref(same.get(arg.name, arg.name)) if isinstance(arg, Ref) else arg

        tensors = {name: tensor for name, tensor in self.tensors.items() if name not in same}
        arguments = {name: map_leaves(pattern, kept) for name, pattern in self.arguments.items()}
        return replace(self, arguments=arguments, tensors=tensors)


@dataclass
class Traced:
    """The graph of one call, and what Dynamo saw on each path.

    `rewrapped` has a graph for each other value of a flag that changes only how the result is wrapped.
    """

    graph: Graph
    exports: list[Export]
    rewrapped: list[Graph]


def make_example(signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]) -> Example:
    """A call, with the first dimension of each tensor dynamic."""
    tensors: dict[str, torch.Tensor] = {}
    paths: dict[str, str] = {}
    given: dict[str, torch.Tensor] = {}

    def leaf(value: object, path: str) -> Arg:
        if not isinstance(value, torch.Tensor):
            try:
                return literal(value)
            except TypeError:
                raise TraceError(f"its argument {path} is a {type(value).__name__}") from None
        if value.layout != torch.strided or value.is_nested:
            raise TraceError(f"its argument {path} is not a dense tensor")
        name = f"x{len(tensors)}"
        tensors[name], paths[name] = torch.empty(value.shape, dtype=value.dtype, device=value.device), path
        given[name] = value
        return Ref(name)

    bound, names = signature.bind(args, kwargs), signature.names(len(args))
    # After a default that was passed and is left out, the other arguments can only be keywords.
    positional = tuple(itertools.takewhile(bound.__contains__, names))
    keywords = tuple(name for name in (*names[len(positional) :], *kwargs) if name in bound)
    order = [
        name for name in dict.fromkeys((*signature.positional, *positional, *sorted(bound))) if name in bound
    ]
    try:
        arguments = {name: describe(bound[name], leaf, name) for name in order}
    except TypeError as error:
        raise TraceError(str(error)) from error
    dynamic = {name: frozenset(range(min(tensor.dim(), 1))) for name, tensor in tensors.items()}
    orders = {name: dims for name, t in given.items() if (dims := memory_order(t.shape, t.stride()))}
    first = {id(tensor): name for name, tensor in reversed(given.items())}
    repeats = {name: first[id(tensor)] for name, tensor in given.items() if first[id(tensor)] != name}
    return Example(arguments, positional, keywords, tensors, paths, dynamic, orders, repeats)


def trace_call(root: object, example: Example, device: torch.device) -> Traced:
    """Traces one call, with both sides of each branch on data."""
    containers = ContainerQuestions(container_places(example.passed))
    flags = _flags(root, example)
    try:
        traced = _trace(root, example, device, containers, flags)
    except TraceError:
        if not flags.has_tried:
            raise
        containers, flags.unfit = ContainerQuestions(containers.places), set()
        traced = _trace(root, example, device, containers)
    if flags.unfit:
        traced = _trace(root, example, device, containers, _flags(root, example, flags.unfit))
    if containers.walks_a_set:
        other = _trace(root, example, device, ContainerQuestions(containers.places, backwards=True))
        if other.graph.steps != traced.graph.steps:
            raise Refusal("its result depends on the order of a set, which a trace does not know")
    return traced


def _flags(root: object, example: Example, unfit: Collection[str] = ()) -> Flags:
    parameters = inspect.signature(forward_of(root)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    values = {name: arg for name, arg in example.arguments.items() if arg is None or isinstance(arg, bool)}
    taken = {*parameters, *example.arguments, *unfit}
    return Flags({n: values[n] for n in values.keys() - unfit}, lambda name: takes_any and name not in taken)


def _trace(
    root: object,
    example: Example,
    device: torch.device,
    containers: ContainerQuestions,
    flags: Flags | None = None,
) -> Traced:
    numbers = [
        torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float64, device="cpu")
        for number in example.numbers.values()
    ]
    names, tensors = [*example.tensors, *example.numbers], [*example.tensors.values(), *numbers]
    dynamic = [{*example.dynamic.get(name, ()), *example.tried.get(name, ())} for name in names]
    equal, classes = list[EqualSizes](), ContainerClasses(containers)

    def trace_path() -> tuple[Export, dict[Flag, list[object]]]:
        call = FlatCall(root, example.passed, len(example.positional), names, len(numbers), equal)
        return export_watched(call, tensors, [*map(sorted, dynamic)]), dict(flags.found if flags else {})

    while True:
        questions = Questions(example.tensors, containers)
        with (
            _plain_attention(),
            patched(PLAIN_CHECKPOINTS),
            python_arithmetic(),
            listening(questions),
            patched(NOTING_CLASSES if classes.is_needed else (), classes),
            patched(TRYING_FLAGS if flags else (), flags),
            size_questions() as answers,
        ):
            exports, results = zip(*each_path(trace_path, numbers), strict=True)
        _check_none_is_eager(exports)
        paths = [convert(each.program, names, device, "root.", example.numbers, answers) for each in exports]
        # One side may fix a size or find two equal. Every side must then be traced knowing that.
        if all(path.inputs == paths[0].inputs for path in paths) or not _learn(paths, dynamic, equal):
            break
    if any(path.inputs != paths[0].inputs for path in paths):
        raise TraceError("the two sides of a branch on data need different sizes of input")
    for path in paths:
        guard_numbers(path, example.numbers)
    graph = _finished(paths, example, questions, classes)
    admit_ones(graph, sizes_of(graph, example.shapes))
    rewrapped = []
    for flag in (flag for flag in results[0] if all(flag in each for each in results)):
        ends = [_returning(path, each[flag]) for path, each in zip(paths, results, strict=True)]
        with contextlib.suppress(TraceError):
            other = _finished(ends, example, questions, classes)
            rewrapped.append(replace(other, arguments=other.arguments | dict([flag]), guards=graph.guards))
    return Traced(graph, list(exports), rewrapped)


def _check_none_is_eager(exports: Sequence[Export]) -> None:
    ran = {code for export in exports for code in export.code}
    for function in marked_functions(EAGER):
        if function.__code__ in ran:
            where = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
            raise Refusal(f"it calls {function.__qualname__}, which is marked eager", where)


def _finished(paths: list[Graph], example: Example, questions: Questions, classes: ContainerClasses) -> Graph:
    """One graph for all the paths, which takes the call's arguments and gives its result."""
    graph = merge_paths(paths)
    graph.arguments = {name: classes.loosened(pattern, name) for name, pattern in example.arguments.items()}
    graph.steps = list(with_results(graph.steps, example.passed, list(example.numbers)))
    assumed = questions.assumptions(graph)
    graph.assumptions = frozenset(
        a for a in assumed if a.kind != "inherited" or a.tensor not in classes.loose
    )
    share_as_eager(graph)
    leading = (type.shape[0] for type in graph.inputs.values() if type.shape)
    graph.batch = tuple(size for size in list(leading)[:1] if isinstance(size, str))
    return graph


def _returning(path: Graph, tokens: list[Any]) -> Graph:
    """`path`, with another flat result made of the tensors and numbers in its own."""
    end: Any = path.steps[-1]
    value = tuple(end.value[each.number] if isinstance(each, Place) else literal(each) for each in tokens)
    return replace(path, steps=[*path.steps[:-1], Return(value)])


def check_keyword_order(root: object, example: Example, graph: Graph, device: torch.device) -> None:
    """Raises if `graph` follows the order of the tensors in `**kwargs`, which a call is free to change."""
    named = inspect.signature(forward_of(root)).parameters
    if sum(name not in named and isinstance(example.arguments[name], Ref) for name in example.keywords) < 2:
        return
    other = trace_call(root, replace(example, keywords=example.keywords[::-1]), device).graph
    if other.steps != graph.steps:
        raise TraceError("its result depends on the order of its keyword arguments")


def _learn(graphs: list[Graph], dynamic: list[set[int]], equal: list[EqualSizes]) -> bool:
    before = (sum(map(len, dynamic)), len(equal))
    for graph in graphs:
        first: dict[Expr, tuple[int, int]] = {}
        for index, type in enumerate(graph.inputs.values()):
            for dim, size in enumerate(type.shape):
                pair = EqualSizes(first.setdefault(size, (index, dim)), (index, dim))
                if isinstance(size, int):
                    dynamic[index].discard(dim)
                elif pair.one != pair.other and pair not in equal:
                    equal.append(pair)
    return before != (sum(map(len, dynamic)), len(equal))


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """torch.nn's transformer layers would otherwise trace as one opaque operator."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
