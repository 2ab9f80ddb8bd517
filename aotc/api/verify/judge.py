"""Decides whether a bundle can be compared with its eager model here, and starts the comparison."""

import importlib.util
import shlex
from dataclasses import dataclass
from typing import Literal

from aotc.api.launch import launch
from aotc.cache.lookup import is_for_model
from aotc.cache.manifest import Manifest
from aotc.cache.query import local_hardware
from aotc.cache.remote_sources import has_remote_code
from aotc.errors import Error
from aotc.hf.files import open_model
from aotc.hf.hub import HubRepo
from aotc.modules.factory import as_factory
from aotc.platform.world import world_size
from cache_store import Store


@dataclass(frozen=True)
class Verdict:
    """How a bundle compared with eager. `distance` is the largest relative L2 distance, if it agrees."""

    result: Literal["agrees", "differs", "skipped"]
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


def _check_artifacts(store: Store, manifest: Manifest) -> None:
    """In a separate process, and before any is loaded here, since a faulty one may crash."""
    if not manifest.artifacts:
        return
    from aotc.checker.bundle import check_bundle

    if faults := check_bundle(store, manifest):
        raise Error("; ".join(faults), "build it again on this machine, where the build can run them")


def _compare(store: Store, manifest: Manifest, model: str | None, trusted: bool) -> Verdict:
    from aotc.api.verify.compare_outputs import compare

    arguments = str(store.root), manifest.key, model, trusted and has_remote_code(manifest)
    if manifest.recipe.ranks == world_size():
        found = compare(*arguments)
    else:
        found = launch(manifest.recipe.ranks, compare, *arguments)
    weights = "random weights" if found["random_weights"] else model
    detail = f"agrees with eager ({weights}) to within {found['distance']:.1g}"
    if found["on_text"]:
        detail += ", and on text and token ids"
    return Verdict("agrees", detail, found["distance"])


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
    if has_remote_code(manifest) and not trusted:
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
