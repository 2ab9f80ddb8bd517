"""Loads a bundle on this rank, in step with the other ranks, as the model that its task calls for."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed

from aotc.cache.manifest import Manifest
from aotc.errors import CacheMiss, Error, UsageError
from aotc.families import family_of
from aotc.hf.files import ModelFiles, open_model
from aotc.platform.world import world_size
from aotc.runtime.closing import Closable
from aotc.runtime.group import Group
from aotc.runtime.io.model_files import files_for_load
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.family import runtime_of
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.peft_files import adapter_beside
from cache_store import Store

_AskedDevice: TypeAlias = torch.device | str | int | None


def load_bundle(
    find: Callable[[], Manifest],
    store: Store,
    files: ModelFiles,
    *,
    device: _AskedDevice = None,
    weights: object = None,
    **options: object,
) -> Closable:
    """The model that the bundle from `find` serves. If one rank cannot load it, every rank raises."""
    group = Group() if world_size() > 1 or torch.distributed.is_initialized() else None

    def open_rank() -> tuple[Rank, Path | None]:
        manifest, size = find(), group.size if group else 1
        if manifest.recipe.ranks != size:
            raise Error(
                f"bundle {manifest.key[:12]} has {manifest.recipe.ranks} ranks, and the world size is {size}",
                f"start it with torchrun --nproc-per-node {manifest.recipe.ranks}",
            )
        place = pick_device(manifest, device)
        home = _home_of(weights, files)
        beside = files_for_load(store, manifest, files, None if home is files else home)
        rank = Rank(store, manifest, place, lambda: _checkpoint(weights, home), beside, group)
        beside.hold(["config.json"])
        runtime_of(manifest.task).hold_files(rank, beside)
        return rank, adapter_beside(home, manifest) if home else None

    rank, adapter = group.together(open_rank) if group else open_rank()
    if group:
        _check_same_bundle(group, rank.manifest)
        group.use_device(rank.device)
    task = rank.manifest.task
    family = family_of(task)
    if refused := family.refused(options):
        raise UsageError(f"{refused[0]} is for decoders, and this model's task is {task}", "leave it out")
    taken = {name: value for name, value in options.items() if name in family.options}
    model: Any = runtime_of(task).load(rank, **taken)
    if adapter:
        model.load_lora(adapter)
    return model


def load_module(store: Store, manifest: Manifest, device: _AskedDevice, weights: object) -> Closable:
    """A module that traced whole, on these weights."""
    if manifest.programs != ("forward",):
        raise UsageError(
            f"only parts of {manifest.identity.name} are compiled, so it cannot run without its source",
            "make the module, load its weights, and call aotc.attach",
        )
    place, home = pick_device(manifest, device), _home_of(weights, None)
    return runtime_of(manifest.task).load(Rank(store, manifest, place, lambda: _checkpoint(weights, home)))


def pick_device(manifest: Manifest, asked: _AskedDevice) -> torch.device:
    """The device that was asked for, else this rank's card, else the CPU, as the bundle's target says."""
    if manifest.target.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise CacheMiss(
            f"bundle {manifest.key[:12]} is for {manifest.target}, and torch sees no GPU", "run aotc doctor"
        )
    index = torch.device(asked).index if asked is not None else None
    count, local_rank = torch.cuda.device_count(), os.environ.get("LOCAL_RANK", "")
    if index is None and local_rank.isdecimal():
        index = int(local_rank) % count
        torch.cuda.set_device(index)
    if index is not None and index >= count:
        raise UsageError(f"there is no device cuda:{index}; this machine has {count}")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _home_of(weights: object, files: ModelFiles | None) -> ModelFiles | None:
    """The folder or repository that holds the weights, if they are in one."""
    if weights is None:
        return files
    if not isinstance(weights, str | os.PathLike) or weights == "random" or Path(weights).is_file():
        return None
    return open_model(weights)


def _checkpoint(weights: object, home: ModelFiles | None) -> Checkpoint | None:
    """The weights, or None for random ones. `home` is their `_home_of`."""
    if isinstance(weights, Mapping):
        return Checkpoint.from_tensors(weights, "the state dict")
    if weights == "random":
        return None
    if home:
        return Checkpoint.from_files(home.checkpoint(), home.spec)
    if isinstance(weights, str | os.PathLike):
        return Checkpoint.from_files([Path(weights)], str(weights))
    if weights is not None:
        raise UsageError(f'weights is a {type(weights).__name__}, not a folder, a state dict or "random"')
    return Checkpoint.from_tensors({}, "a load with no weights")


def _check_same_bundle(group: Group, manifest: Manifest) -> None:
    keys = group.exchange(manifest.key[:12])
    if len(set(keys)) > 1:
        held = ", ".join(f"rank {rank} has {key}" for rank, key in enumerate(keys))
        raise Error(
            f"the ranks hold different bundles: {held}", "give every rank the same cache, or pass key="
        )
