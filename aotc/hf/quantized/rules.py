"""What a format's rule is told of a layer, and the ways in which libraries match a layer's name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from aotc.errors import BuildError
from aotc.ir.specs.packing import Scheme

_LITERAL = re.compile(r"[\w.]+")


@dataclass(frozen=True)
class Layer:
    """One matrix of a model, or of one expert.

    `names` are its module's, in the model and in any checkpoint, since a config may list either. `classes`
    are its module's class and bases. A layer `in_block` is in one of the numbered layers of the text model.
    """

    names: tuple[str, ...]
    kind: Literal["linear", "expert", "head", "embedding"]
    classes: tuple[str, ...]
    in_block: bool


# How a checkpoint stores a layer, or `None` if it leaves the layer alone.
Rule: TypeAlias = Callable[[Layer], Scheme | None]


def perhaps(scheme: Scheme) -> Scheme:
    """`scheme`, for a layer that the checkpoint may as well have left alone."""
    return replace(scheme, optional=True)


def lineage(name: str) -> list[str]:
    """A module's name, and then those of the modules that it is in."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def compiled(pattern: str) -> re.Pattern[str]:
    """A regular expression from a config."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise BuildError(
            f"the quantization config has {pattern!r:.80}, which is no regular expression: {error}",
            "mend it, or copy it again",
        ) from error


def listed_in(patterns: Iterable[str]) -> Callable[[Layer], bool]:
    """transformers' test: a pattern is the end of a name, or matches its start up to a dot."""
    literal = set(patterns)
    lengths = {len(each) for each in literal if each}
    # A list may have a thousand plain names, and a model a hundred thousand experts.
    others = [
        compiled(rf"(?:{each})(?:(?<=\.)|(?=\.|$))") for each in literal if not _LITERAL.fullmatch(each)
    ]
    starts = {each.removesuffix(".") for each in literal}

    def is_listed(name: str) -> bool:
        if not starts.isdisjoint(lineage(name)) or any(name[-length:] in literal for length in lengths):
            return True
        return any(each.match(name) for each in others)

    return lambda layer: any(map(is_listed, layer.names))
