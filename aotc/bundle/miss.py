"""Words a lookup that found no single bundle: what differs, and the command that mends it."""

import json
import shlex
from typing import Any

from aotc.bundle.config import ABSENT
from aotc.bundle.errors import CacheMiss, CorruptArtifact, Error, UsageError
from aotc.bundle.location import open_store
from aotc.bundle.lookup import Difference, Lookup, Request
from cache_store import Store

_FLAGS = ("tp", "pp", "dtype", "batch_sizes", "task", "attention", "quantize", "lora_rank")
_SHOWN = 5


def show(value: Any) -> str:
    """A field's value in a few characters."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    if value is None or value is ABSENT:
        return "none" if value is None else "not set"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 100 else f"{text[:97]}..."


def build_command(store: Store, request: Request, model: str, recipe: str | None = None) -> str:
    """The shell command that builds what `request` asks for."""
    if not model:
        return f"call aotc.build(module, example_inputs, cache_dir={str(store.root)!r})"
    words = ["aotc", "build", "--model", model, *(["--recipe", recipe] if recipe else [])]
    choices = {"tp": request.ranks, **request.choices}
    for name in _FLAGS:
        if name in choices and (recipe or name not in ("tp", "pp") or choices[name] > 1):
            words += [f"--{name.replace('_', '-')}", show(choices[name])]
    if "level" in choices:
        words.append(f"-O{choices['level']}")
    words += ["--target", request.hardware[0].name]
    if store.root != open_store().root:
        words += ["--cache-dir", str(store.root)]
    return shlex.join(words)


def failure(store: Store, lookup: Lookup, command: str) -> Error | None:
    """Why a load cannot take the lookup's first match, if it cannot. `command` would build one."""
    name = lookup.request.identity.name
    if undecided := lookup.undecided():
        listed = "; ".join(
            f"{choice} {' or '.join(map(show, values))}" for choice, values in undecided.items()
        )
        choice, value = next((choice, show(values[0])) for choice, values in undecided.items())
        return UsageError(
            f"several bundles serve {name}, and their results differ ({listed})",
            f'choose one, as with --{choice} {value}, or {choice}="{value}" in Python',
        )
    if lookup.matches:
        return None
    if damaged := [error for error in lookup.unreadable if isinstance(error, CorruptArtifact)]:
        return CorruptArtifact(f"no readable bundle serves {name}, and {damaged[0].message}", command)
    return CacheMiss(
        f"no bundle in {store.root} serves {name}: {_cause(store, lookup)}", _hint(lookup, command)
    )


def _cause(store: Store, lookup: Lookup) -> str:
    causes = [error.message for error in lookup.unreadable[:1]]
    if lookup.refused:
        manifest, found = lookup.refused[0]
        listed = [phrase(difference) for difference in found[:_SHOWN]]
        listed += [f"{len(found) - _SHOWN} more that aotc explain lists"] if len(found) > _SHOWN else []
        causes.append(f"the nearest, {manifest.key[:12]}, differs in {', '.join(listed)}")
    return "; ".join(causes) or ("it holds only other models" if store.keys() else "the cache is empty")


def phrase(difference: Difference) -> str:
    """One difference, with both values."""
    return f"{difference.field} (built {show(difference.built)}, here {show(difference.wanted)})"


def _hint(lookup: Lookup, command: str) -> str:
    fields = [difference.field for difference in lookup.refused[0][1]] if lookup.refused else []
    if fields == ["digest"]:
        return "fetch the pinned bundle again; change the pin only if you trust this one"
    if fields == ["ranks"]:
        # After a `#`, so that the whole line can still be pasted into a shell.
        return f"{command}  # or start {lookup.refused[0][0].recipe.ranks} ranks, with --tp or torchrun"
    return command
