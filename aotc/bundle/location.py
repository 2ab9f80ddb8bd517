"""Decides where the cache is."""

import os
from pathlib import Path

from cache_store import Store

PathLike = str | os.PathLike[str]


def user_cache() -> Path:
    """The folder under which this user's programs keep their caches."""
    # os.path.expanduser leaves `~` alone for a user with no home, where Path.home() raises.
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))


def open_store(cache_dir: PathLike | None = None) -> Store:
    """The cache in `cache_dir`, else in `AOTC_CACHE_DIR`, else the user's. Touches nothing."""
    root = cache_dir or os.environ.get("AOTC_CACHE_DIR") or user_cache() / "aotc"
    return Store(Path(os.path.expanduser(root)).absolute())
