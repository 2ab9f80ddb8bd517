"""What each model family's file hands back."""

from dataclasses import dataclass
from typing import Any

from aotc.compiler.build import TracedProgram


@dataclass(frozen=True)
class FamilyTrace:
    """Each rank's programs by name, the code objects that Dynamo ran, and notes for the user."""

    ranks: list[dict[str, TracedProgram]]
    code: list[Any]
    notes: list[str]
