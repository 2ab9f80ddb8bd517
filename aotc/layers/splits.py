"""Says how tensor parallelism divides a dimension between ranks."""

import itertools
from fractions import Fraction
from typing import TypeAlias

# Where each rank's part of a dimension starts and stops, as fractions of its length, which a reshape keeps.
Parts: TypeAlias = tuple[tuple[Fraction, Fraction], ...]
# A dimension of a tensor, and its parts.
Split: TypeAlias = tuple[int, Parts]


def even_parts(units: int, ranks: int) -> Parts:
    """Divides a dimension that is made of `units` as evenly as whole units allow."""
    return tuple(itertools.pairwise(Fraction(-(-units * rank // ranks), units) for rank in range(ranks + 1)))
