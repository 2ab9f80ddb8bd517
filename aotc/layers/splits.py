"""Says how tensor parallelism divides a dimension between ranks."""

import itertools
import math
from fractions import Fraction
from typing import TypeAlias

# Where each rank's part of a dimension starts and stops, as fractions of its length, which a reshape keeps.
Parts: TypeAlias = tuple[tuple[Fraction, Fraction], ...]
# A dimension of a tensor, and its parts.
Split: TypeAlias = tuple[int, Parts]


def even_parts(units: int, ranks: int) -> Parts:
    """Divides a dimension that is made of `units` as evenly as whole units allow."""
    return tuple(itertools.pairwise(Fraction(-(-units * rank // ranks), units) for rank in range(ranks + 1)))


def by_heads(heads: int, groups: int, ranks: int) -> Parts:
    """Each rank's heads, divided so that it reads as few as it can of the `groups` that heads share."""
    if groups >= ranks:
        return even_parts(groups, ranks)
    # Ranks share a group, each with some of the heads that read it.
    sharing = [ranks // groups + (group < ranks % groups) for group in range(groups)]
    return tuple(
        ((group + start) / groups, (group + stop) / groups)
        for group, count in enumerate(sharing)
        for start, stop in even_parts(heads // groups, count)
    )


def group_parts(groups: int, parts: Parts) -> Parts | None:
    """The groups that each part of the heads reads. A part is whole groups, or lies within one."""
    result = []
    for start, stop in parts:
        first, end = math.floor(start * groups), math.ceil(stop * groups)
        result.append((Fraction(first, groups), Fraction(end, groups)))
        if end - first > 1 and result[-1] != (start, stop):
            return None
    return tuple(result)
