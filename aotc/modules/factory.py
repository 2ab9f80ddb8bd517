"""Names a user's model: `file.py:func` or `package.module:func`."""

import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aotc.errors import Error, UsageError


@dataclass(frozen=True)
class Factory:
    """A function that returns `(module, example_inputs)`, in a file or in an importable module."""

    spec: str
    location: str
    function: str

    @property
    def name(self) -> str:
        """For display, and for finding its bundle where the source is absent. It holds no folder."""
        return f"{Path(self.location).name}:{self.function}"

    def exists(self) -> bool:
        """Whether the source is on this machine."""
        if self.location.endswith(".py"):
            return Path(self.location).expanduser().is_file()
        _search(Path.cwd())
        package = self.location.partition(".")[0]
        return package in sys.modules or importlib.util.find_spec(package) is not None

    def call(self) -> tuple[Any, Any]:
        """Runs the user's code, and gives its module, in eval mode, and its example inputs."""
        if not self.exists():
            raise UsageError(f"{self.location} was not found", "give file.py:func or package.module:func")
        try:
            function = getattr(self._import(), self.function, None)
            result = function() if callable(function) else None
        except Exception as error:
            raise Error(f"{self.spec} raised {type(error).__name__}: {error}", "-v shows where") from error
        if not callable(function):
            raise UsageError(
                f"{self.location} has no function {self.function}", "check the name after the colon"
            )
        if not (isinstance(result, tuple | list) and len(result) == 2 and callable(result[0])):
            raise UsageError(
                f"{self.spec} returned a {type(result).__name__}", "return (module, example_inputs)"
            )
        module, examples = result
        return module.eval() if hasattr(module, "eval") else module, examples

    def _import(self) -> Any:
        if not self.location.endswith(".py"):
            return importlib.import_module(self.location)
        # Under the name that `import` gives it, so that a server which imports it finds the same sources.
        path = Path(self.location).expanduser().resolve()
        _search(path.parent)
        known = sys.modules.get(path.stem)
        if known and Path(getattr(known, "__file__", None) or "").resolve() == path:
            return known
        spec: Any = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        if path.stem not in sys.stdlib_module_names:
            sys.modules[path.stem] = module
        try:
            spec.loader.exec_module(module)
        except BaseException:
            if sys.modules.get(path.stem) is module:
                del sys.modules[path.stem]
            raise
        return module


def as_factory(model: object) -> Factory | None:
    """The factory that `model` names, if it has that form and is not a folder."""
    spec = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    match = re.fullmatch(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)", spec.strip(), re.DOTALL)
    return Factory(spec, match[1], match[2]) if match and not os.path.isdir(spec) else None


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
