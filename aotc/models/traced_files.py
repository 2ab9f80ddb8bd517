"""Names the Python modules whose code a trace ran."""

import sys
from collections.abc import Iterable
from typing import Any


def traced_modules(code: Iterable[Any]) -> set[str]:
    """The modules that hold these code objects, less torch and Python's own, which versions stand for."""
    files = {item.co_filename for item in code}
    names = {n for n, m in list(sys.modules.items()) if getattr(m, "__dict__", {}).get("__file__") in files}
    return {name for name in names if name.partition(".")[0] not in {"torch", *sys.stdlib_module_names}}
