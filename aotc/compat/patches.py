"""Replaces parts of torch, Triton and transformers, and fails if a part is no longer there.

Patches are listed in tables at the top level of a module, where tests/compat finds them.
"""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from aotc.errors import BuildError
from aotc.platform.packages import numbers

# Makes the new value from the original, and from any state that `patched` was given.
Replacement: TypeAlias = Callable[..., object]


@dataclass(frozen=True)
class Patch:
    """A change to one attribute of a library. `target` is `"module:name"` or `"module:Class.name"`.

    With a `key`, the target is a dict, and that item of it is replaced. `other_names` are what other releases
    call the attribute. A target with a `since` may be missing from releases of its library before that one.
    """

    target: str
    reason: str
    replacement: Replacement
    key: Hashable = None
    other_names: tuple[str, ...] = ()
    since: str = ""


def value(new: object) -> Replacement:
    """A replacement that has no use for the original."""
    return lambda original, *state: new


def given(original: object, new: object) -> object:
    """A replacement that is the state itself."""
    return new


def returning(result: object) -> Replacement:
    """A replacement for a function, which does nothing but give `result`."""
    return value(lambda *args, **kwargs: result)


def around(hook: Callable[..., object]) -> Replacement:
    """A replacement for a function, which calls `hook` with the state, the original and its own arguments."""
    return lambda original, *state: lambda *args, **kwargs: hook(*state, original, *args, **kwargs)


@contextlib.contextmanager
def patched(patches: Iterable[Patch], *state: object) -> Iterator[None]:
    """Applies `patches` while the block runs. Each replacement is given `state`."""
    with contextlib.ExitStack() as undo:
        for patch in patches:
            for owner, name in locate(patch):
                undo.callback(_replace(patch, owner, name, state))
        yield


def install(patches: Iterable[Patch], *state: object) -> None:
    """Applies `patches` for good. Only a process of aotc's own, such as a compile worker, may do that."""
    for patch in patches:
        for owner, name in locate(patch):
            _replace(patch, owner, name, state)


def locate(patch: Patch) -> list[tuple[object, str]]:
    """The owner of the target, with each name under which it has it. Raises if the target has gone."""
    module, _, path = patch.target.partition(":")
    holder, _, name = path.rpartition(".")
    owner, names = None, []
    with contextlib.suppress(ImportError, AttributeError):
        owner = pkgutil.resolve_name(f"{module}:{holder}")
        names = [each for each in (name, *patch.other_names) if hasattr(owner, each)]
    found = [(owner, each) for each in names if patch.key is None or patch.key in getattr(owner, each)]
    if found:
        return found
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "")
    if version and patch.since and numbers(version) < numbers(patch.since):
        return []
    item = "" if patch.key is None else f"[{patch.key}]"
    raise BuildError(
        f"{library} {version or '(not installed)'} has no {module}.{path}{item}, which aotc patches",
        f"install a tested {library}, which aotc doctor names",
    )


def _replace(patch: Patch, owner: Any, name: str, state: tuple[object, ...]) -> Callable[[], object]:
    """Makes one change, and returns the function that undoes it."""
    original = getattr(owner, name)
    if patch.key is not None:
        item = original[patch.key]
        original[patch.key] = patch.replacement(item, *state)
        return partial(original.__setitem__, patch.key, item)
    if not isinstance(owner, type):
        setattr(owner, name, patch.replacement(original, *state))
        return partial(setattr, owner, name, original)

    stored = inspect.getattr_static(owner, name)
    undo = partial(setattr, owner, name, stored) if name in vars(owner) else partial(delattr, owner, name)
    if isinstance(stored, staticmethod | classmethod):
        function: Any = patch.replacement(stored.__func__, *state)
        setattr(owner, name, type(stored)(function))
    else:
        setattr(owner, name, patch.replacement(original, *state))
    return undo
