"""Names the hardware that compiled code needs."""

import difflib
import re
from dataclasses import dataclass

from aotc.errors import UsageError

X86_LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
CPUS = (*X86_LEVELS, "aarch64")
# `cpu` and `cuda` stand for this machine's, and are resolved before a Target is made.
LOCAL = ("cpu", "cuda")
_GPU = re.compile(r"sm_([7-9]|[1-9][0-9])([0-9])")
_SYNONYMS = {"gpu": "cuda", "arm64": "aarch64"}


@dataclass(frozen=True)
class Target:
    """A CPU instruction set such as `x86-64-v3`, or a GPU architecture such as `sm_90`."""

    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def device(self) -> str:
        """The type of torch device that the code runs on."""
        return "cuda" if self.name.startswith("sm_") else "cpu"

    @property
    def capability(self) -> tuple[int, int]:
        """A GPU's compute capability, such as `(9, 0)`."""
        major, minor = divmod(int(self.name.removeprefix("sm_")), 10)
        return major, minor

    def runs(self, built: "Target") -> bool:
        """Whether this hardware runs code that was built for `built`.

        GPUs must be equal: even within a generation, a kernel may need more shared memory than a card has.
        """
        if self.name in X86_LEVELS and built.name in X86_LEVELS:
            return X86_LEVELS.index(built.name) <= X86_LEVELS.index(self.name)
        return self == built


def target_name(text: str) -> str:
    """The usual spelling of a target, or of `cpu` or `cuda`, however it was typed."""
    name = text.strip().lower().replace("_", "-")
    name = re.sub(r"^sm-?(\d+)\.?(\d)$", r"sm_\1\2", _SYNONYMS.get(name, name))
    if name in CPUS or name in LOCAL or _GPU.fullmatch(name):
        return name
    known = [*LOCAL, *CPUS, "sm_80", "sm_89", "sm_90"]
    nearest = "".join(f"did you mean {near}? " for near in difflib.get_close_matches(name, known, n=1))
    raise UsageError(f"{text!r} is not a target", f"{nearest}choose from {', '.join(known)} or a later sm_NN")
