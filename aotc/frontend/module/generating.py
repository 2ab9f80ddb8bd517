"""Says what is compiled of a model that generates: its layers, around their KV cache and attention."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import torch

from aotc.compiler.check.sizes import meets
from aotc.compiler.graph import Graph
from aotc.compiler.trace.callbacks.layers import Trace, cache_names, trace_layer
from aotc.compiler.trace.calls import Example
from aotc.compiler.trace.sizes import MOST_FIXED, shapes_at, size_guards
from aotc.compiler.trace.variants import Variants
from aotc.modules.caches import generating_modules

STACK_REASON = "generate calls it in many ways, so its layers are compiled one by one"


def is_stack(root: object, target: object) -> bool:
    """Whether `target` is a transformers model that generates, or a stack of layers in one.

    Such a forward chooses masks and positions by values, by the kind of cache and by many options, and takes
    time to trace for each of its layers.
    """
    model = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(target, model) and is_in_generating(root, target)


def trace_part(
    root: object, target: object, examples: list[Example], trace: Trace, batch_sizes: Sequence[int]
) -> Variants:
    """What `trace` makes of a part's calls, with stand-ins if it is given a cache or may be."""
    is_cached = any(map(cache_names, examples))
    if not is_cached and not is_in_generating(root, target):
        return trace(examples)
    variants = trace_layer(target, examples, trace, is_part=target is not root)
    is_leaf = isinstance(target, torch.nn.Module) and not any(True for _ in target.children())
    rows = [shape[0] for example in examples for shape in list(example.shapes.values())[:1] if shape]
    rows = [*batch_sizes, *list(dict.fromkeys(rows))[:MOST_FIXED]]
    served: list[object] = []
    for graph in variants.graphs if is_cached or is_leaf else ():
        # The length of a prompt seldom comes again, and a leaf has too few kernels to gain from fixed sizes.
        steps = _steps(graph, rows) if cache_names(graph) else ()
        calls = [(graph.arguments, shapes_at(graph, defaultdict(int, sizes))) for sizes in steps]
        graph.fixed = tuple(sizes for sizes, call in zip(steps, calls, strict=True) if call not in served)
        served += calls
    return variants


def is_in_generating(root: object, target: object) -> bool:
    """Whether `target` is a model in `root` that generates, or a module of one."""
    return isinstance(root, torch.nn.Module) and target in generating_modules(root.modules())


def _steps(graph: Graph, rows: Sequence[int]) -> tuple[dict[str, int], ...]:
    """The sizes of a step that adds one token to each of so many rows, so far as the graph takes them."""
    states = graph.shape(next(iter(graph.inputs))) if graph.inputs else ()
    found = []
    for count in dict.fromkeys(rows) if len(states) == 3 else ():
        pairs = list(zip(states, (count, 1), strict=False))
        sizes = {symbol: size for symbol, size in pairs if isinstance(symbol, str)}
        if all(sizes.get(symbol, symbol) == size for symbol, size in pairs):
            found += [sizes] if meets(sizes, size_guards(graph, sizes)) else []
    return tuple(found)
