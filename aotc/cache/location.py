"""Decides where the cache is."""

import os
from pathlib import Path

from aotc.platform.paths import PathLike, user_cache
from cache_store import Store


def open_store(cache_dir: PathLike | None = None) -> Store:
    """The cache in `cache_dir`, else in `AOTC_CACHE_DIR`, else the user's. Touches nothing."""
    root = cache_dir or os.environ.get("AOTC_CACHE_DIR") or user_cache() / "aotc"
    return Store(Path(os.path.expanduser(root)).absolute())
