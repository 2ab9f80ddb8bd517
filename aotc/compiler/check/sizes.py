"""Chooses the sizes at which an artifact is traced, and those at which it is checked.

`least` is as in `Piece`. The sizes of a symbol in it grow in steps of about its least.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import TensorType

# Inductor plans for the example sizes, so they are those of a usual prompt. They are smaller where many
# sizes multiply, or where the piece cannot take large ones.
_EXAMPLE_UNITS = (96, 12, 2)
# Odd, and past one and several vectors or blocks, so that loops have both a body and a tail.
_LONG_SIZES = (19, 131)
_SEARCHED = 1024


def free_symbols(inputs: Mapping[str, TensorType], sizes: Mapping[str, int]) -> list[str]:
    """The symbols in the shapes of `inputs` that `sizes` does not fix."""
    names = symbols(*[size for tensor in inputs.values() for size in tensor.shape])
    return [name for name in names if name not in sizes]


def example_sizes(names: Sequence[str], least: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Sizes to trace with, best first. They differ, so that no two symbols are taken to be equal."""
    units = _EXAMPLE_UNITS[1:] if len(names) > 2 else _EXAMPLE_UNITS
    for unit in units:
        yield _scaled({name: unit * (number + 2) for number, name in enumerate(names)}, least)


def trial_sizes(
    names: Sequence[str], guards: Sequence[Expr], least: Mapping[str, int]
) -> list[dict[str, int]]:
    """Sizes to check at: all 1, all odd, then each symbol long in turn, or the nearest that meet `guards`."""
    ones = dict.fromkeys(names, 1)
    odd = {name: 3 + 2 * number for number, name in enumerate(names)}
    wishes = [ones, odd]
    for size, others in zip(_LONG_SIZES, (odd, ones), strict=True):
        wishes += [others | {name: size} for name in names]
    found = [sizes for wish in wishes if (sizes := _nearest(_scaled(wish, least), guards, least)) is not None]
    return [sizes for number, sizes in enumerate(found) if sizes not in found[:number]]


def roomy_sizes(
    names: Sequence[str], guards: Sequence[Expr], least: Mapping[str, int]
) -> list[dict[str, int]]:
    """The example sizes that meet `guards`, smallest first, for a piece that refuses the usual trials."""
    return [sizes for sizes in reversed(list(example_sizes(names, least))) if _meets(sizes, guards)]


def _scaled(sizes: dict[str, int], least: Mapping[str, int]) -> dict[str, int]:
    """Not whole multiples of the least, which would leave no remainder for a stride that divides it."""
    return {name: size * least[name] + size - 1 if name in least else size for name, size in sizes.items()}


def _nearest(wish: dict[str, int], guards: Sequence[Expr], least: Mapping[str, int]) -> dict[str, int] | None:
    """Starts from any sizes that meet `guards`, and brings each symbol down towards its wished size."""
    largest = max(wish.values(), default=1)
    equal = (dict.fromkeys(wish, size) for size in range(largest, _SEARCHED))
    starts = itertools.chain([wish], equal, example_sizes(list(wish), least))
    sizes = next((start for start in starts if _meets(start, guards)), None)
    if sizes is None:
        return None
    for name, wished in wish.items():
        lower = (sizes | {name: size} for size in range(wished, sizes[name]))
        sizes = next((candidate for candidate in lower if _meets(candidate, guards)), sizes)
    return sizes


def _meets(sizes: Mapping[str, int], guards: Sequence[Expr]) -> bool:
    try:
        return all(evaluate(guard, sizes) for guard in guards)
    except ZeroDivisionError:
        return False
