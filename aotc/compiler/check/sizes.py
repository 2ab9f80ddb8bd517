"""Chooses the sizes at which an artifact is traced, and those at which it is checked.

`least` is as in `Piece`. The sizes of a symbol in it grow in steps of about its least.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aotc.ir.expr import Expr, evaluate, symbols
from aotc.ir.plan import Piece, TensorType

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


def piece_examples(piece: Piece, names: Sequence[str]) -> list[dict[str, int]]:
    """The `example_sizes` of these symbols of a piece, but for those that its first sample gives."""
    sample = next(iter(piece.samples), {})
    return _distinct(_with_sample(sizes, sample) for sizes in example_sizes(names, piece.least))


def piece_trials(piece: Piece, names: Sequence[str], guards: Sequence[Expr]) -> list[dict[str, int]]:
    """The `trial_sizes` of these symbols of a piece, or its samples if it has some that meet `guards`."""
    usual = trial_sizes(names, guards, piece.least)
    sampled = map(_with_sample, itertools.cycle(usual or [dict.fromkeys(names, 1)]), piece.samples[1:])
    return _distinct(sizes for sizes in sampled if meets(sizes, guards)) or usual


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
    return _distinct(found)


def roomy_sizes(
    names: Sequence[str], guards: Sequence[Expr], least: Mapping[str, int]
) -> list[dict[str, int]]:
    """The example sizes that meet `guards`, smallest first, for a piece that refuses the usual trials."""
    return [sizes for sizes in reversed(list(example_sizes(names, least))) if meets(sizes, guards)]


def _with_sample(sizes: dict[str, int], sample: Mapping[str, int]) -> dict[str, int]:
    return {name: sample.get(name, size) for name, size in sizes.items()}


def _distinct(sizes: Iterable[dict[str, int]]) -> list[dict[str, int]]:
    return list({tuple(each.items()): each for each in sizes}.values())


def _scaled(sizes: dict[str, int], least: Mapping[str, int]) -> dict[str, int]:
    """Not whole multiples of the least, which would leave no remainder for a stride that divides it."""
    return {name: size * least[name] + size - 1 if name in least else size for name, size in sizes.items()}


def _nearest(wish: dict[str, int], guards: Sequence[Expr], least: Mapping[str, int]) -> dict[str, int] | None:
    """Starts from any sizes that meet `guards`, and brings each symbol down towards its wished size."""
    largest = max(wish.values(), default=1)
    equal = (dict.fromkeys(wish, size) for size in range(largest, _SEARCHED))
    starts = itertools.chain([wish], equal, example_sizes(list(wish), least))
    sizes = next((start for start in starts if meets(start, guards)), None)
    if sizes is None:
        return None
    for name, wished in wish.items():
        lower = (sizes | {name: size} for size in range(wished, sizes[name]))
        sizes = next((candidate for candidate in lower if meets(candidate, guards)), sizes)
    return sizes


def meets(sizes: Mapping[str, int], guards: Sequence[Expr]) -> bool:
    """Whether every guard holds at these sizes."""
    try:
        return all(evaluate(guard, sizes) for guard in guards)
    except ZeroDivisionError:
        return False
