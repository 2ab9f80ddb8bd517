"""Guesses, from a layer's calls, which others its model will make. A wrong guess only costs a trace."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from aotc.compiler.trace.calls import Example
from aotc.ir.plan import Arg, Ref


def with_mask_dims(call: Example) -> Example:
    """`call`, in which the keys of a mask or a bias are meant to vary, and its heads are not."""
    masks = [name for name, tensor in list(call.tensors.items())[1:] if tensor.dim() == 4]
    return replace(call, dynamic=call.dynamic | {name: call.dynamic[name] - {1} | {3} for name in masks})


def likely_calls(calls: Sequence[Example], is_cache: Callable[[Arg], bool]) -> Iterator[Example]:
    """For each form: a batch whose rows share their positions, and both kinds of batch with no cache."""
    for call in {call.form: call for call in sorted(calls, key=_fitness)}.values():
        arguments = {name: None if is_cache(arg) else arg for name, arg in call.arguments.items()}
        yield from _sharing_positions(call)
        if arguments != call.arguments:
            yield (uncached := replace(call, arguments=arguments))
            yield from _sharing_positions(uncached)


def _fitness(call: Example) -> tuple[int, int]:
    """Highest for the first step, whose masks fit a call with no cache, and then for few sizes of 1."""
    shapes = [shape for shape in call.shapes.values() if shape]
    return -sum(shape[-1] for shape in shapes), -sum(shape.count(1) for shape in shapes)


def _sharing_positions(call: Example) -> Iterator[Example]:
    """The call for several rows, with one row of the rotary tables or of a bias for all, if it has any."""
    direct = {arg.name for arg in call.arguments.values() if isinstance(arg, Ref)}
    first, *others = [name for name, shape in call.shapes.items() if shape] or [""]
    shapes = call.shapes
    shared = [n for n in others if n not in direct or (len(shapes[n]) == 4 and shapes[n][1] > 1)]
    if shared and len(shapes[first]) == 3:
        rows = shapes[first][0]
        own = [name for name in (first, *others) if name not in shared and shapes[name][0] == rows]
        shapes |= {name: (max(rows, 2), *shapes[name][1:]) for name in own}
        shapes |= {name: (1, *shapes[name][1:]) for name in shared}
        yield replace(
            call.resized(shapes),
            dynamic=call.dynamic | {name: call.dynamic[name] - {0} for name in shared},
            listed=call.listed | {call.paths[name] for name in shared},
        )
