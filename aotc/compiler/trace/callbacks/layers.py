"""Traces a layer with stand-ins for its KV cache, its number, and each argument that it only hands on.

Such an argument is no part of the contract. So one trace serves every kind of cache and of mask, at every
length, in every equal layer.
"""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch

from aotc.compat.captured_outputs import captured_key
from aotc.compat.patches import patched
from aotc.compiler.graph import Graph
from aotc.compiler.trace.callbacks.likely import likely_calls, with_mask_dims
from aotc.compiler.trace.callbacks.steps import define_operators, write_callbacks
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.compat.held_values import LISTENING, Listener
from aotc.compiler.trace.errors import TraceError
from aotc.compiler.trace.sizes import covers
from aotc.compiler.trace.stand_ins import Held, HeldCache, HeldPair
from aotc.compiler.trace.variants import Variants
from aotc.ir.plan import Arg, Const, Ref, Tree, leaves, map_leaves
from aotc.modules.caches import ANY, OPTIONAL, PAIR, SINGLE
from aotc.modules.containers import class_kind
from aotc.modules.paths import HOOKS
from aotc.modules.signature import forward_of

Trace: TypeAlias = Callable[[list[Example]], Variants]
_INDEX = re.compile(r"_?layer_(idx|id|index|num|number)")
_HOOKS_FACT = re.compile(rf"^value\((self.*\.{HOOKS[0]})\)$")
# transformers hands these down to every layer if a call has them, and takes `None` for one that is left out.
_OPTIONS = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")


def cache_names(call: Example | Graph) -> list[str]:
    """The arguments of a call that are KV caches."""
    return [name for name, arg in call.arguments.items() if isinstance(arg, Const) and arg.kind == "cache"]


def trace_layer(layer: object, examples: Sequence[Example], trace: Trace, is_part: bool) -> Variants:
    """What `trace` makes of these calls, and of others that are likely.

    Only a module that `is_part` of another may refer to its submodules, as a root can be loaded without them.
    """
    define_operators()
    modules = dict(layer.named_modules()) if is_part and isinstance(layer, torch.nn.Module) else {}
    indices = {
        f"{path}.{name}".lstrip(".")
        for path, module in modules.items()
        for name, value in vars(module).items()
        if type(value) is int and _INDEX.fullmatch(name)
    }
    options = _options(layer) if modules else []
    held = _may_be_held(examples, options)
    while True:
        listener = Listener({id(module): path for path, module in modules.items()}, indices)
        calls = _distinct([_with_stand_ins(with_mask_dims(example), held, options) for example in examples])
        try:
            with _not_capturing(modules.values()), patched(LISTENING, listener):
                variants = trace(calls)
                _add_likely(variants, calls, trace)
        except TraceError as error:
            if listener.needed is None and (listener.refusal or not (held or indices)):
                raise listener.refusal or error from None
            if listener.needed is None:  # Only the real values give the true reason, if there is one.
                held, indices = set(), set()
                continue
        if listener.needed is None:
            break
        held, indices = held - {listener.needed}, indices - {listener.needed}
    if listener.changes_what_is_shared():
        raise TraceError("it changes in place a tensor that it shares with its KV cache")
    for graph in variants.graphs:
        write_callbacks(graph, dict(listener.calls.values()))
        _restore_arguments(graph, options)
    for export in variants.exports if modules else ():
        export.facts = {_HOOKS_FACT.sub(r"own_hooks(\1)", fact) for fact in export.facts}
    return variants


def _add_likely(variants: Variants, calls: list[Example], trace: Trace) -> None:
    """Adds the calls that other options of `generate` would give, so far as the layer takes them."""
    for call in likely_calls(calls, lambda arg: _cache(arg) is not None):
        graphs = [graph for graph in variants.graphs if graph.arguments == call.arguments]
        if not any(
            graph.inputs.keys() == call.tensors.keys() and covers(graph, call.shapes, {}) for graph in graphs
        ):
            with contextlib.suppress(TraceError):
                variants.add(replace(trace([call]), pins=[]))


def _options(layer: object) -> list[str]:
    """The options of a model's call that may reach this layer."""
    parameters = inspect.signature(forward_of(layer)).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in _OPTIONS if takes_any or name in parameters]


def _may_be_held(examples: Sequence[Example], options: Collection[str]) -> set[str]:
    """The arguments that are worth a try. A wrong guess costs a part of a trace."""
    names, used = set(options), set[str]()
    for example in examples:
        first, *others = [*example.passed] or [""]
        names.update(others)
        used.update((first, *cache_names(example)))
        for name, arg in example.passed.items():
            tensor = example.tensors[arg.name] if isinstance(arg, Ref) else None
            is_states = tensor is not None and tensor.is_floating_point() and tensor.dim() == 3
            if is_states or isinstance(arg, Tree):
                used.add(name)
    return names - used


def _with_stand_ins(example: Example, held: Collection[str], options: Sequence[str]) -> Example:
    """The call with stand-ins. Its other tensors are named in order, so that more calls look alike."""
    keywords = (*example.keywords, *[name for name in options if name in held and name not in example.passed])
    stand_ins = {name: _pattern(Held, name) for name in (*example.positional, *keywords) if name in held}
    arguments = example.arguments | stand_ins
    # Calls that pass an option and calls that leave it out are to have one form.
    arguments |= {name: arguments.pop(name) for name in options if name in stand_ins}
    refs = [leaf.name for leaf in leaves(tuple(arguments.values())) if isinstance(leaf, Ref)]
    names = {name: f"x{index}" for index, name in enumerate(dict.fromkeys(refs))}
    rows = next((Ref(name) for name in refs if example.tensors[name].dim()), None)
    for name in cache_names(example):
        cls = HeldPair if example.arguments[name] == Const("cache", PAIR) else HeldCache
        arguments[name] = _pattern(cls, name, None, rows)
    if any(isinstance(leaf, Const) and leaf.kind == "cache" for leaf in leaves(tuple(arguments.values()))):
        raise TraceError("it is given a KV cache inside a container")

    def renamed(table: dict[str, Any]) -> dict[str, Any]:
        return {names[name]: value for name, value in table.items() if name in names}

    return replace(
        example,
        keywords=keywords,
        arguments={
            name: map_leaves(arg, lambda leaf: Ref(names[leaf.name]) if isinstance(leaf, Ref) else leaf)
            for name, arg in arguments.items()
        },
        tensors=renamed(example.tensors),
        paths=renamed(example.paths),
        dynamic=renamed(example.dynamic),
        orders=renamed(example.orders),
        repeats={name: names[first] for name, first in renamed(example.repeats).items() if first in names},
    )


def _pattern(cls: Any, *items: Arg) -> Tree:
    return Tree(class_kind(cls), items, tuple(field.name for field in dataclasses.fields(cls)))


def _cache(pattern: Arg) -> Const | None:
    """What a contract has for the cache that this pattern stands for, if it does for one."""
    kinds = {class_kind(HeldCache): SINGLE, class_kind(HeldPair): PAIR}
    return (
        Const("cache", kinds[pattern.kind]) if isinstance(pattern, Tree) and pattern.kind in kinds else None
    )


def _distinct(calls: Sequence[Example]) -> list[Example]:
    return list({(call.form, *[t.shape for t in call.tensors.values()]): call for call in calls}.values())


@contextlib.contextmanager
def _not_capturing(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Hides the hooks that collect outputs. A call that asks for those runs in Python."""
    with contextlib.ExitStack() as undo:
        for table in map(vars, modules):
            hooks = table[HOOKS[0]]
            if not any(map(captured_key, hooks.values())):
                continue
            undo.callback(table.__setitem__, HOOKS[0], hooks)
            table[HOOKS[0]] = type(hooks)(
                (key, hook) for key, hook in hooks.items() if not captured_key(hook)
            )
        yield


def _restore_arguments(graph: Graph, options: Collection[str]) -> None:
    """Puts in the place of each stand-in what a call must pass."""
    patterns = {
        name: _cache(arg) or (OPTIONAL if name in options else ANY)
        for name, arg in graph.arguments.items()
        if _cache(arg) or arg == _pattern(Held, name)
    }
    graph.arguments = graph.arguments | patterns
    graph.assumptions = frozenset(each for each in graph.assumptions if each.tensor not in patterns)
