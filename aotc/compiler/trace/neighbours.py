"""Proposes other shapes to trace a call at, from the guards of a trace, and says which are not worth one."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import torch

from aotc.compiler.check.sizes import meets
from aotc.compiler.graph import Graph
from aotc.compiler.trace.ones import is_unified
from aotc.compiler.trace.sizes import Shapes, Sizes, shapes_at, size_guards, sizes_of
from aotc.ir.expr import Expr, symbols

Place: TypeAlias = tuple[str, int]  # a tensor and one of its dimensions
_LIKELY = 32  # any size up to this is likely, as is one of up to four times an example's
_LARGEST_PROBE = 1 << 28  # elements; a blank tensor of this size is never touched


def moved(graph: Graph, sizes: Sizes, batch_sizes: Sequence[int]) -> Iterator[tuple[str, int]]:
    """Each symbol, with each other size of it at which the code may take another path."""
    numbers = {number for guard in size_guards(graph, sizes) for number in _numbers(guard)}
    edges = {number + step for number in numbers for step in (-1, 0, 1)}
    for symbol, size in sizes.items():
        others = {1, 2, size + 1, 2 * max(sizes.values()), 1024, *sizes.values(), *edges}
        # Smaller sizes come last, as they are the likelier not to trace.
        for other in sorted(others.union(batch_sizes) - {0, -1}, key=lambda n: (n < size, n)):
            if meets(sizes | {symbol: other}, _ties(graph, sizes)):
                yield symbol, other


def parted(graph: Graph, shapes: Shapes) -> Iterator[Shapes]:
    """Shapes in which two sizes differ that the code found equal, which may have been by chance."""
    unified = {each[1] for each in graph.conditions if isinstance(each, tuple) and is_unified(each)}
    places = [(n, d) for n, type in graph.inputs.items() for d, s in enumerate(type.shape) if s in unified]
    return (grown(shapes, [place], unused_size(shapes)) for place in places[1:])


def enlarged(
    graph: Graph, shapes: Shapes, steady: Collection[str], is_covered: Callable[[Shapes], object]
) -> Shapes:
    """Shapes with much larger `steady` sizes, where those given are a special case.

    A feature map may have one element, or an image the one size that needs no interpolation.
    """
    sizes = sizes_of(graph, shapes)
    equations = [each for each in graph.conditions if _is_equation(each)]
    bounds = [each for each in graph.conditions if each not in equations]
    has_maps = any(re.search("conv|pool", op.op) for op in graph.ops())
    doubled = {name: sizes | {name: 2 * sizes[name]} for name in steady}
    larger = {
        name: (8 if has_maps else 2) * sizes[name]
        for name, twice in doubled.items()
        if meets(twice, [*bounds, *_ties(graph, sizes)])
        and (has_maps or not meets(twice, equations))
        and not is_covered(shapes_at(graph, twice))
    }
    return shapes_at(graph, sizes | larger)


def grown(shapes: Shapes, places: list[Place], size: int) -> Shapes:
    """`shapes` with `size` at each of these places."""
    return {n: tuple(size if (n, d) in places else s for d, s in enumerate(shapes[n])) for n in shapes}


def unused_size(shapes: Shapes) -> int:
    """An odd size that no dimension has, so that a trace cannot take it for another by chance."""
    used = {size for shape in shapes.values() for size in shape}
    return next(size for size in range(5, 2 * len(used) + 7, 2) if size not in used)


def is_too_large(shapes: Shapes) -> bool:
    """Whether no blank tensors should be made of these shapes, as they are huge or empty."""
    return any(min(s, default=1) < 1 or torch.Size(s).numel() > _LARGEST_PROBE for s in shapes.values())


def is_likely(size: int, seen: int) -> bool:
    """Whether a call may well have `size`, where an example has `seen`."""
    return size <= max(_LIKELY, 4 * seen)


def is_tiny(graph: Graph, shapes: Shapes) -> bool:
    """Whether these shapes lack a graph since an operator tells a feature map of one element from others."""
    sizes = sizes_of(graph, shapes)
    broken = (guard for guard in size_guards(graph, sizes) if not meets(sizes, [guard]))
    not_one = (g for g in broken if isinstance(g, tuple) and g[::2] == ("ne", 1) and isinstance(g[1], tuple))
    return shapes_at(graph, sizes) == shapes and meets(sizes, graph.conditions) and any(not_one)


def _is_equation(guard: Expr) -> bool:
    return isinstance(guard, tuple) and guard[0] == "eq"


def _ties(graph: Graph, sizes: Sizes) -> list[Expr]:
    """The equations between sizes that operators need, such as that a table has a row for each token."""
    equations = filter(_is_equation, size_guards(graph, sizes))
    return [guard for guard in equations if len(symbols(guard)) > 1 and guard not in graph.conditions]


def _numbers(expr: Expr) -> Iterator[int]:
    if isinstance(expr, tuple):
        for part in expr[1:]:
            yield from _numbers(part)
    elif isinstance(expr, int):
        yield abs(expr)
