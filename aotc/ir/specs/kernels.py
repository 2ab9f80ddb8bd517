"""Names and describes the hand-written kernels that a bundle holds for its cuts."""

import hashlib
from dataclasses import dataclass

from aotc.ir.specs.stored import StoredSpec


@dataclass(frozen=True)
class StoredKernel:
    """A compiled kernel in one of the bundle's files, and what its caller must agree with.

    `convention` is the version of its arguments and of the memory layout that it reads. `page_size` is the
    number of tokens in a page of the KV store that it was compiled for, or 0 if it takes any. A library holds
    C functions, where any other file is called as a piece is.
    """

    file: str
    convention: int
    page_size: int = 0
    is_library: bool = False


def kernel_key(kernel: str, spec: StoredSpec) -> str:
    """The key in `Program.kernels` of `kernel` as compiled for `spec`."""
    # As floats, so that a softcap of 50 and one of 50.0 are one spec by name, as they are by equality.
    settings = {name: float(v) if isinstance(v, int) else v for name, v in spec.settings.items()}
    text = repr((spec.kind, sorted(settings.items())))
    return f"{kernel}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
