"""Words a lookup that found no single bundle: what differs, and the command that mends it."""

import json
import shlex
from dataclasses import asdict

from aotc.cache.location import open_store
from aotc.cache.lookup import Difference, Lookup
from aotc.cache.manifest import Manifest
from aotc.cache.remote_sources import has_remote_code
from aotc.errors import CacheMiss, CorruptArtifact, Error, UsageError
from aotc.hf.config import ABSENT
from aotc.hf.quantized.config import method_of
from aotc.platform.packages import source_file
from aotc.platform.target import Target
from aotc.recipes.options import Options
from cache_store import Store

_FLAGS = ("tp", "pp", "dtype", "batch_sizes", "task", "attention", "quantize", "lora_rank")
_SHOWN = 5


def show(value: object) -> str:
    """A field's value in a few characters."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    if value is None or value is ABSENT:
        return "none" if value is None else "not set"
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 100 else f"{text[:97]}..."


def build_command(store: Store, lookup: Lookup, model: str, recipe: str | None = None) -> str:
    """The shell command that builds what was looked for. With no `model`, it is a Python call."""
    query = lookup.query
    options = {"tp": query.ranks, **query.options}
    trusted = _needs_remote_code(lookup)
    return _command(store, model, recipe, options, query.hardware[0], trusted)


def rebuild_command(store: Store, manifest: Manifest, model: str, recipe: str | None = None) -> str:
    """As `build_command`, for the bundle that would take the place of this one."""
    options = {name: value for name, value in asdict(manifest.recipe).items() if value or name == "level"}
    options["target"] = manifest.target.name
    return _command(store, model, recipe, options, manifest.target, has_remote_code(manifest))


def _command(
    store: Store, model: str, recipe: str | None, options: Options, target: Target, trusted: bool
) -> str:
    # One rank is the default, unless a recipe says otherwise.
    given = {n: v for n, v in options.items() if recipe or n not in ("tp", "pp") or v > 1}
    if not model:
        keywords = {**given, **({"recipe": recipe} if recipe else {}), "cache_dir": str(store.root)}
        listed = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
        return f"call aotc.build(module, example_inputs, {listed}), or make real calls inside aotc.record"
    words = ["aotc", "build", "--model", model, *(["--recipe", recipe] if recipe else [])]
    for name in _FLAGS:
        if name in given:
            words += [f"--{name.replace('_', '-')}", show(given[name])]
    if "level" in given:
        words.append(f"-O{given['level']}")
    words += ["--target", target.name]
    if trusted:
        words.append("--trust-remote-code")
    if store.root != open_store().root:
        words += ["--cache-dir", str(store.root)]
    return shlex.join(words)


def _needs_remote_code(lookup: Lookup) -> bool:
    """Whether the model has remote code, which the nearest bundle ran or transformers cannot replace."""
    config = lookup.query.identity.given
    if "auto_map" not in config:
        return False
    if lookup.refused and has_remote_code(lookup.refused[0][0]):
        return True
    package = str(config.get("model_type")).replace("-", "_")
    return source_file(f"transformers.models.{package}") is None


def failure(store: Store, lookup: Lookup, command: str) -> Error | None:
    """Why a load cannot take the lookup's first match, if it cannot. `command` would build one."""
    name = lookup.query.identity.name
    if undecided := lookup.undecided():
        listed = "; ".join(
            f"{option} {' or '.join(map(show, values))}" for option, values in undecided.items()
        )
        option, value = next((option, show(values[0])) for option, values in undecided.items())
        return UsageError(
            f"several bundles serve {name}, and their results differ ({listed})",
            f'choose one, as with --{option} {value}, or {option}="{value}" in Python',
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
    # What is not part of the command comes after a `#`, so that the whole line can be pasted into a shell.
    query = lookup.query
    only = {found[0].field: manifest for manifest, found in reversed(lookup.refused) if len(found) == 1}
    if query.options.get("quantize") and (method := method_of(query.identity.given)):
        return f"leave out quantize: the checkpoint is quantized already, with {method}"
    if "digest" in only and all(manifest.digest != query.digest for manifest, _ in lookup.refused):
        return "fetch the pinned bundle again; change the pin only if you trust this one"
    if query.key or query.digest:
        return f"{command}  # then load without the {'key' if query.key else 'digest'}, or with the new one"
    if "quantize" in only and (kind := only["quantize"].recipe.quantize):
        return f'{command}  # or take the {kind} bundle: --quantize {kind}, or quantize="{kind}" in Python'
    if "ranks" in only:
        recipe = only["ranks"].recipe
        flags = " ".join(
            f"--{name} {getattr(recipe, name)}" for name in ("tp", "pp") if getattr(recipe, name) > 1
        )
        if flags:
            return f"{command}  # or start {recipe.ranks} ranks, with {flags} or torchrun"
        return f"{command}  # or run one process, without torchrun"
    return command
