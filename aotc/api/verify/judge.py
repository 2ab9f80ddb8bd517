"""Decides whether a bundle can be compared with its eager model here, and starts the comparison."""

import importlib.util
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from aotc.cache.lookup import is_for_model
from aotc.cache.manifest import Manifest
from aotc.cache.query import local_hardware
from aotc.cache.remote_sources import has_own_code
from aotc.errors import Error
from aotc.hf.files import ModelFiles, open_model
from aotc.hf.hub import HubRepo
from aotc.hf.tokenizer_record import has_tokenizer
from aotc.modules.factory import as_factory
from aotc.platform.world import world_size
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
    if obstacle := _unfit(store, manifest, model):
        return Verdict("skipped", f"not compared with eager: {obstacle[0]}", hint=obstacle[1])
    try:
        _check_artifacts(store, manifest)
        if manifest.identity.kind != "module":
            model = model or _downloaded(manifest)
        if obstacle := _lacks_source(manifest, model, trusted):
            checked = "its artifacts agree with their steps, but it is " if manifest.artifacts else ""
            return Verdict("skipped", f"{checked}not compared with eager: {obstacle[0]}", hint=obstacle[1])
        return _compare(store, manifest, model, trusted)
    except Error as error:
        return Verdict("differs", error.message, hint=error.hint)


def has_weights(files: ModelFiles) -> bool:
    """Whether the model has a checkpoint. Otherwise it is compared on random weights."""
    return not isinstance(files.place, Path) or any(files.place.glob("*.safetensors*"))


def has_text(files: ModelFiles) -> bool:
    """Whether the model is compared on text too."""
    return has_weights(files) and has_tokenizer(files)


def _check_artifacts(store: Store, manifest: Manifest) -> None:
    """In a process of their own and before any is loaded here, since a faulty one may crash."""
    if not manifest.artifacts:
        return
    from aotc.checker.bundle import check_bundle

    if faults := check_bundle(store, manifest):
        raise Error("; ".join(faults), "build it again on this machine, where the build can run them")


def _compare(store: Store, manifest: Manifest, model: str | None, trusted: bool) -> Verdict:
    job: dict[str, Any] = {"cache_dir": str(store.root), "key": manifest.key, "model": model}
    job["trusted"] = trusted and has_own_code(manifest)
    distance = None
    if manifest.recipe.ranks == world_size():
        distance = verify_rank(**job)
    else:
        from aotc.api.launch import launch

        launch(manifest.recipe.ranks, job, click.get_current_context().params["verbose"], "verify")
    files = open_model(model) if model and manifest.identity.kind != "module" else None
    is_random = model is None or (files is not None and not has_weights(files))
    detail = f"agrees with eager ({'random weights' if is_random else model})"
    if distance is not None:
        detail += f" to within {distance:.1g}"
    if files and has_text(files):
        detail += ", and on text and token ids"
    return Verdict("agrees", detail, distance)


def _unfit(store: Store, manifest: Manifest, model: str | None) -> tuple[str, str] | None:
    """Why a bundle is not for this machine or for `model`, and what to do about it."""
    if not any(hardware.runs(manifest.target) for hardware in local_hardware(None, None)):
        return f"it is for {manifest.target}", "verify it on a machine that runs that target"
    if model is None:
        return None
    factory = as_factory(model)
    if manifest.identity.kind == "module":
        is_its_model = factory is not None and factory.name == manifest.identity.name
    else:
        is_its_model = factory is None and is_for_model(manifest.stored, open_model(model))
    if is_its_model:
        return None
    explain = shlex.join(["aotc", "explain", "--model", model, "--cache-dir", str(store.root)])
    return f"it was not built for {model}", f"leave out --model, or run {explain}"


def _lacks_source(manifest: Manifest, model: str | None, trusted: bool) -> tuple[str, str] | None:
    """Why the eager model cannot be made, and what to do about it."""
    if manifest.identity.kind == "module" and model is None:
        return f"it needs the source of {manifest.identity.name}", "pass --model file.py:func"
    if has_own_code(manifest) and not trusted:
        return "its eager model is the model's own code", "pass --model X --trust-remote-code"
    files = open_model(model) if model and manifest.identity.kind != "module" else None
    if files and files.find("adapter_config.json") and not importlib.util.find_spec("peft"):
        return f"transformers applies the adapter of {model} only with peft", "pip install peft"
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
    from aotc.api.verify.compare_outputs import compare

    return compare(cache_dir, key, model, trusted)
