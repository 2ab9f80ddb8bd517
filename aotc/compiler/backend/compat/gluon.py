"""Lets an artifact launch a kernel that is written in Gluon, which Inductor cannot trace.

The launcher calls a Triton kernel with the same name and arguments, which only shows what it writes to.
Inductor makes the launch for that one, and is handed the Gluon kernel when it comes to compile it.
"""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from aotc.compat.patches import Patch, around, patched
from aotc.errors import BuildError


class GluonFailed(BuildError):
    """Gluon is experimental, and changes with each release of Triton."""


@contextlib.contextmanager
def substituted(name: str) -> Iterator[None]:
    """Compiles the kernel `module:name` in place of its stand-in. Raises `GluonFailed` unless that works."""
    swapped: list[object] = []
    try:
        with patched([_SOURCE], pkgutil.resolve_name(name), swapped):
            yield
    except Exception as error:
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise GluonFailed(f"this Triton does not compile its Gluon kernel: {cause}") from error
    if not swapped:
        raise GluonFailed("this torch did not ask for its Gluon kernel")


def _source(
    kernel: Any, swapped: list[object], usual: Callable[..., object], called: Any, *types: object
) -> object:
    from triton.experimental.gluon._runtime import GluonASTSource

    if not called.__name__.startswith(kernel.__name__) or called.arg_names != kernel.arg_names:
        return usual(called, *types)
    swapped.append(called)
    return GluonASTSource(kernel, *types)


_SOURCE = Patch(
    "torch._inductor.runtime.triton_heuristics:ASTSource",
    "Inductor copies a kernel's text and reads it as Triton",
    around(_source),
)
