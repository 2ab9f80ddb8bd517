"""A content-addressed store of bundles that many processes share. It knows neither torch nor aotc."""

from cache_store.errors import Damaged, NewerFormat, StoreError
from cache_store.manifest import FileEntry, StoredBundle
from cache_store.store import Store
from cache_store.writer import Writer, open_writer

__all__ = [
    "Damaged",
    "FileEntry",
    "NewerFormat",
    "Store",
    "StoreError",
    "StoredBundle",
    "Writer",
    "open_writer",
]
