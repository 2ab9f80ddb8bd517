"""Paths as callers give them, and the folder for a user's caches."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def user_cache() -> Path:
    """The folder under which this user's programs keep their caches."""
    # os.path.expanduser leaves `~` alone for a user with no home, where Path.home() raises.
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
