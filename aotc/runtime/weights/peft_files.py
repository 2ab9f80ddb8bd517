"""Reads a LoRA adapter as peft saves it, and refuses one that would not give peft's results."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from aotc.cache.manifest import Manifest
from aotc.errors import Error, UsageError
from aotc.families import family_of
from aotc.hf.files import ModelFiles
from aotc.ir.specs.adapters import Adaptable
from aotc.platform.textfile import read_json
from aotc.runtime.weights.peft_targets import Targets, find_targets

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_CONFIG_LIMIT = 4 << 20
_KEY = re.compile(
    r"base_model\.model\.(.+?)\.(?:lora_([AB])\.weight|lora_embedding_([AB])|(base_layer)\.weight)"
)
_MERGE = "merge it into the model with peft's merge_and_unload, and load that"
_REFUSED = (
    "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters", "layer_replication",
    "alora_invocation_tokens", "ensure_weight_tying",
)  # fmt: skip
# peft names each variant of LoRA `use_X` or `X_config`. All but these are refused, those yet to come too.
_HONOURED = ("use_rslora", "eva_config", "runtime_config")
# The others, such as PiSSA, change the base weights whenever peft loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """By module: A `[rank, in]` and B `[out, rank]` times the scale, and any copy of a base weight."""

    folder: Path
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]]
    base_weights: dict[str, torch.Tensor]


def adapter_beside(files: ModelFiles, manifest: Manifest) -> Path | None:
    """The folder of the adapter among a model's files, which transformers would apply, or None if none is.

    Raises if this bundle cannot apply it.
    """
    path = files.find(_CONFIG)
    if path is None:
        return None
    if "lora_rank" not in family_of(manifest.task).options:
        raise Error(
            f"{files.spec} has an adapter ({_CONFIG}), and aotc applies those only to decoders", _MERGE
        )
    config = _read_config(path.parent)
    if not manifest.recipe.lora_rank:
        patterns = config.get("rank_pattern")
        ranks = [config.get("r", 8), *(patterns.values() if isinstance(patterns, dict) else ())]
        most = max((rank for rank in ranks if isinstance(rank, int)), default=8)
        raise Error(
            f"{files.spec} has an adapter ({_CONFIG}), and bundle {manifest.key[:12]} has no room for one",
            f"build and run with --lora-rank {most}, or lora_rank={most} in Python",
        )
    return files.need(_TENSORS).parent


def read_adapter(
    folder: str | os.PathLike[str], modules: Mapping[str, Adaptable], most: int, has_experts: bool
) -> Adapter:
    """The adapter in `folder`, which must fit these modules and have no rank above `most`."""
    if not isinstance(folder, str | os.PathLike):
        raise UsageError(f"an adapter is named by its folder, not by a {type(folder).__name__}")
    folder = Path(os.path.expanduser(folder))
    config = _read_config(folder)
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in _read_tensors(folder).items():
        match = _KEY.fullmatch(key)
        if not match:
            raise Error(f"the adapter in {folder} holds {key}, which is no LoRA factor", _MERGE)
        if match[1] not in modules:
            raise Error(
                f"the adapter in {folder} changes {match[1]}, "
                "which is no linear layer or embedding of this model",
                "check that it was trained on this model",
            )
        parts.setdefault(match[1], {})[match[2] or match[3] or match[4]] = tensor
    if not parts:
        raise Error(f"the adapter in {folder} holds no tensors", "save it again with save_pretrained")
    parts = _targeted(folder, config, find_targets(config, folder / _CONFIG, modules, has_experts), parts)
    base_weights = {name: held.pop("base_layer") for name, held in parts.items() if "base_layer" in held}
    factors = {name: _factors(folder, config, modules[name], held, most) for name, held in parts.items()}
    return Adapter(folder, factors, base_weights)


def _targeted(
    folder: Path, config: dict[str, Any], targets: Targets, parts: dict[str, dict[str, torch.Tensor]]
) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors of the modules that the config names. peft skips the others."""
    if unclear := sorted(parts.keys() & targets.unclear):
        raise Error(
            f"{targets.unclear[unclear[0]]} in {folder / _CONFIG} leaves out {unclear[0]}, "
            "which peft may adapt all the same",
            "list the modules to adapt in target_modules, by their full names, with no layers_to_transform",
        )
    if targets.chosen.isdisjoint(parts):
        raise Error(
            f"the adapter in {folder} has no factors for a module that its target_modules, "
            "exclude_modules and layers_to_transform leave in",
            f"check that its {_CONFIG} and {_TENSORS} belong together",
        )
    # A module with no factors keeps those that peft starts it with, whose product is otherwise zero.
    if (bare := sorted(targets.chosen - parts.keys())) and not config.get("init_lora_weights", True):
        raise Error(
            f"the adapter in {folder} has no factors for {bare[0]}, which its target_modules names "
            "and its init_lora_weights would fill at random",
            "check that the adapter is complete",
        )
    return {name: held for name, held in parts.items() if name in targets.chosen}


def _read_config(folder: Path) -> dict[str, Any]:
    if not os.path.isfile(folder / _CONFIG):
        raise Error(f"{folder} has no {_CONFIG}", "name the folder that peft's save_pretrained wrote")
    config = read_json(folder / _CONFIG, _CONFIG_LIMIT)
    kind = config.get("peft_type") if isinstance(config, dict) else None
    if kind != "LORA":
        raise Error(f"the adapter in {folder} has the peft_type {kind!r:.40}, and only LORA is read", _MERGE)
    for name, value in config.items():
        is_variant = (name.startswith("use_") or name.endswith("_config")) and name not in _HONOURED
        if (
            (value and (is_variant or name in _REFUSED))
            or (name == "bias" and value != "none")
            or (name == "init_lora_weights" and value not in _PLAIN_STARTS)
        ):
            raise Error(
                f"the adapter in {folder} sets {name} to {value!r:.80}, which aotc cannot honour", _MERGE
            )
    return config


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if not os.path.isfile(folder / _TENSORS):
        raise Error(
            f"{folder} has no {_TENSORS}", "save the adapter as safetensors: a .bin file is never unpickled"
        )
    try:
        with safe_open(folder / _TENSORS, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    except (SafetensorError, OSError) as error:
        raise Error(f"{folder / _TENSORS} cannot be read: {error}", "download or copy it again") from error


def _factors(
    folder: Path, config: dict[str, Any], module: Adaptable, parts: dict[str, torch.Tensor], most: int
) -> tuple[torch.Tensor, torch.Tensor]:
    rank = _setting(folder, config, "r", "rank_pattern", module.module)
    if rank > most:
        raise Error(
            f"the adapter in {folder} has rank {rank} in {module.module}, "
            f"and this bundle has room for {most}",
            f"build with --lora-rank {rank} or more",
        )
    for name, shape in {"A": [rank, module.inputs], "B": [module.outputs, rank]}.items():
        found = list(parts[name].shape) if name in parts else "missing"
        if found != shape or rank < 1:
            raise Error(
                f"lora_{name} of {module.module} in {folder} is {found}, and the model needs {shape}",
                "check that the adapter is complete and was trained on this model",
            )
    alpha = _setting(folder, config, "lora_alpha", "alpha_pattern", module.module)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return parts["A"].float(), parts["B"].float() * scale


def _setting(folder: Path, config: dict[str, Any], name: str, patterns_name: str, module: str) -> float:
    """The value of the first pattern that matches the end of `module`, else the one for the whole adapter."""
    try:
        patterns = (config.get(patterns_name) or {}).items()
        matching = [value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)]
    except (re.error, AttributeError) as error:
        raise Error(f"{patterns_name} in {folder / _CONFIG} is not valid: {error}", "mend it") from error
    value = matching[0] if matching else config.get(name, 8)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Error(f"{name} for {module} in {folder / _CONFIG} is {value!r:.40}, not a number", "mend it")
    return value
