"""Tells how many ranks run together and which one this is, without importing torch."""

import os
import sys
from types import ModuleType

from aotc.errors import UsageError


def world_size() -> int:
    """The size of the process group, else what a launcher has announced, else 1."""
    group = _initialised()
    return group.get_world_size() if group else _variable("WORLD_SIZE", 1)


def world_rank() -> int:
    """This process's rank among `world_size()`."""
    group = _initialised()
    return group.get_rank() if group else _variable("RANK", 0) if world_size() > 1 else 0


def _initialised() -> ModuleType | None:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def _variable(name: str, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(least)
    if not text.isdecimal() or int(text) < least:
        raise UsageError(f"{name} is {text!r}, not a number from {least} up", "unset it, or use torchrun")
    return int(text)
