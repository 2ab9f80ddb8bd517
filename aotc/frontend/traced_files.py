"""Names the Python modules whose code a trace ran."""

import sys
from collections.abc import Iterable
from types import CodeType

from aotc.modules.values import is_library


def traced_modules(code: Iterable[CodeType]) -> set[str]:
    """The modules that hold these code objects, less those that a version stands for.

    A script that is run is left out too: in another process `__main__` is another file.
    """
    files = {item.co_filename for item in code}
    names = {n for n, m in list(sys.modules.items()) if getattr(m, "__dict__", {}).get("__file__") in files}
    return {name for name in names if not is_library(name) and name not in ("__main__", "__mp_main__")}
