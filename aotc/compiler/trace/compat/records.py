"""What a trace of a user's module read."""

from dataclasses import dataclass, field
from typing import Any

from torch._guards import Source


@dataclass(frozen=True)
class Read:
    """One thing that a trace did with the value at one of Dynamo's sources.

    `kind` is the name of a guard, or one of these, with this `detail`:

        VALUE      it took the value, which is the detail
        SAME       it took it for the object that it has from the source in the detail
        IS         it asked whether it is that object
        ATTRIBUTE  it looked up the attribute of this name. HASATTR is for one that may be missing
        KEY        it looked up this key
        KEYS       it depends on all the keys, if this is a dict
        PRINTED    it made a string of it
    """

    source: Source
    kind: str
    detail: Any = None


@dataclass
class Reads:
    """What one trace read, in order, and `refusals`, which say what it read that no fact can check.

    `scope` holds the names that Dynamo's global sources start from. `inherited` lists the attributes that
    were looked up on classes, for those that have no source.
    """

    reads: list[Read] = field(default_factory=list)
    scope: dict[str, object] = field(default_factory=dict)
    inherited: list[tuple[type, str]] = field(default_factory=list)
    tensor_attributes: set[str] = field(default_factory=set)
    questions: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)
