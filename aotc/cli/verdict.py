"""Decides whether a bundle can be compared with its eager model here, and starts the comparison."""

from dataclasses import dataclass
from typing import Any

import click

from aotc.bundle.errors import Error
from aotc.bundle.factory import as_factory
from aotc.bundle.hub import HubRepo
from aotc.bundle.lookup import is_for_model
from aotc.bundle.manifest import Manifest
from aotc.bundle.own_code import has_own_code
from aotc.bundle.source import open_model
from aotc.bundle.wanted import local_hardware
from aotc.bundle.world import world_size
from cache_store import Store


@dataclass(frozen=True)
class Verdict:
    """How a bundle compared with eager: `agrees`, `differs` or `skipped`."""

    result: str
    detail: str
    distance: float | None = None
    hint: str | None = None


def judge(store: Store, manifest: Manifest, model: str | None, trusted: bool) -> Verdict:
    """Compares a whole bundle with `model`, or with the eager model that its manifest describes."""
    if obstacle := _obstacle(manifest, model, trusted):
        return Verdict("skipped", f"not compared with eager: {obstacle[0]}", hint=obstacle[1])
    model = model or _downloaded(manifest)
    job: dict[str, Any] = {"cache_dir": str(store.root), "key": manifest.key, "model": model}
    job["trusted"] = trusted and has_own_code(manifest)
    detail, distance = f"agrees with eager ({model or 'random weights'})", None
    try:
        if manifest.recipe.ranks == world_size():
            distance = verify_rank(**job)
        else:
            from aotc.cli.launch import launch

            launch(manifest.recipe.ranks, job, click.get_current_context().params["verbose"], "verify")
    except Error as error:
        return Verdict("differs", error.message, hint=error.hint)
    return Verdict("agrees", detail if distance is None else f"{detail} to within {distance:.1g}", distance)


def _obstacle(manifest: Manifest, model: str | None, trusted: bool) -> tuple[str, str] | None:
    """Why a bundle cannot be compared here, and what to do about it."""
    if not any(hardware.runs(manifest.target) for hardware in local_hardware(None, None)):
        return f"it is for {manifest.target}", "verify it on a machine that runs that target"
    factory = as_factory(model) if model else None
    if manifest.identity.kind == "module":
        if factory is None or factory.name != manifest.identity.name:
            return f"it needs the source of {manifest.identity.name}", "pass --model file.py:func"
    elif model and (factory or not is_for_model(manifest.stored, open_model(model))):
        return f"it was not built for {model}", "leave out --model, or run aotc explain"
    elif has_own_code(manifest) and not trusted:
        return "its eager model is the model's own code", "pass --model X --trust-remote-code"
    return None


def _downloaded(manifest: Manifest) -> str | None:
    """The hub model that a bundle was built from, if its weights are on this machine."""
    name = manifest.identity.name
    if "/" not in name:
        return None
    files = open_model(name)
    names = ("model.safetensors", "model.safetensors.index.json")
    is_here = isinstance(files.place, HubRepo) and any(map(files.place.cached, names))
    return name if is_here and is_for_model(manifest.stored, files) else None


def verify_rank(cache_dir: str, key: str, model: str | None, trusted: bool) -> float:
    """Does one rank's part of a comparison with eager."""
    from aotc.cli.against_eager import compare

    return compare(cache_dir, key, model, trusted)
