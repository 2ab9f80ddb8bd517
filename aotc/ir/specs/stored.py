"""The stored form of a spec whose class lies outside `aotc.ir`, such as that of one kind of layer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StoredSpec:
    """A kind's fixed name, and the fields of its spec that are not at their default.

    The file that defines the kind also defines the spec, as a frozen dataclass of numbers, strings and tuples
    of those. It converts with `codec.store_spec` and `codec.read_spec`. So a new kind changes nothing here,
    and a program can be read without importing that file, which may need torch.
    """

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
