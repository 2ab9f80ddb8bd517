"""Says what share of a model's work runs compiled, and where the rest is done."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aotc.frontend.module.recording import Recording


@dataclass(frozen=True)
class Left:
    """A part that stays in Python, with its own `share` of the work. If it `failed`, a trace was wanted."""

    place: str
    where: str
    reason: str
    failed: bool = True
    share: float = 0.0


@dataclass(frozen=True)
class Coverage:
    """The `compiled` share of the work, and that of each part or method that does its own `in_python`."""

    compiled: float
    in_python: dict[Any, float]

    @classmethod
    def of(cls, recording: Recording, compiled: Collection[Any], methods: Mapping[str, int]) -> "Coverage":
        """`methods` has the work that the modules' other methods did, outside any forward."""
        left = Counter[Any](methods)
        for stack, work in recording.work.items():
            if not any(target in compiled for target in stack):
                left[stack[-1]] += work
        total = recording.work.total() + sum(methods.values()) or 1
        return cls(1 - left.total() / total, {part: work / total for part, work in left.items()})


def share_line(compiled: float) -> str:
    """The first of a build's notes. It says 100% only of all the work."""
    return f"{math.floor(compiled * 1000 + 1e-9) / 10:.1f}% of the work is compiled"


def left_lines(left: Sequence[Left]) -> list[str]:
    """One line for each cause, however many layers it holds for."""
    causes: dict[str, list[Left]] = {}
    for each in left:
        causes.setdefault(": ".join(filter(None, (each.where, each.reason))), []).append(each)
    return [
        f"{first.place}{f' and {len(more)} more' if more else ''} left in Python: {cause} "
        f"({_percent(sum(each.share for each in (first, *more)))} of the work)"
        for cause, (first, *more) in causes.items()
    ]


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%" if share else "none"
