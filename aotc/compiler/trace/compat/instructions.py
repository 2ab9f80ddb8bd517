"""Patches the handlers through which Dynamo runs Python's instructions."""

import dis
import re
from collections.abc import Callable

from aotc.compat.patches import Patch, around

# Each has a table of its own: for the traced call, for the functions that it calls, and for generators.
TRANSLATORS = (
    "InstructionTranslator",
    "InliningInstructionTranslator",
    "InliningGeneratorInstructionTranslator",
)


def instruction_patches(names: str, reason: str, hook: Callable[..., object]) -> tuple[Patch, ...]:
    """Patches that put `hook` around the handler of each instruction whose name has the pattern `names`."""
    codes = {code for name, code in dis.opmap.items() if re.search(names, name)}

    def hooked(table: list[object], *state: object) -> list[object]:
        return [around(hook)(each, *state) if code in codes else each for code, each in enumerate(table)]

    return tuple(
        Patch(f"torch._dynamo.symbolic_convert:{each}.dispatch_table", reason, hooked) for each in TRANSLATORS
    )
