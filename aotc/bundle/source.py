"""Opens a Hugging Face model, given as a folder or as a name on the hub."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from aotc.bundle.errors import Error, UsageError
from aotc.bundle.hub import HubRepo, hub_repo
from aotc.bundle.location import PathLike
from aotc.bundle.textfile import read_json

MAX_CONFIG_BYTES = 16 << 20
MAX_CONFIG_DEPTH = 32
MAX_JSON_BYTES = 128 << 20
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = ("_config.json", "special_tokens_map.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class ModelFiles:
    """A model's files. `name` is for display, and `spec` is what the user typed, for hints.

    `trusted` is the caller's word that the model's own code may run. No file can set it.
    """

    name: str
    spec: str
    place: Path | HubRepo
    trusted: bool = False

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The contents of config.json."""
        path = self.need("config.json")
        config = read_json(path, MAX_CONFIG_BYTES)
        if not isinstance(config, dict) or not config:
            raise Error(f"{path} is not a model's config", "it should be a JSON object with a model_type")
        if _too_deep(config, MAX_CONFIG_DEPTH):
            raise Error(f"{path} nests deeper than the limit of {MAX_CONFIG_DEPTH}", "copy it again")
        return config

    def find(self, filename: str) -> Path | None:
        """The model's file of this name, fetched if need be, or None if it has none."""
        if isinstance(self.place, HubRepo):
            return self.place.find(filename)
        return self.place / filename if (self.place / filename).is_file() else None

    def json(self, filename: str) -> Any:
        """The contents of a JSON file of the model's, or None if it has none."""
        path = self.find(filename)
        contents = read_json(path, MAX_JSON_BYTES) if path else None
        if path and filename.endswith(_SETTINGS) and not isinstance(contents, dict):
            raise UsageError(f"{path} is not a JSON object", "mend it, or copy it again")
        return contents

    def checkpoint(self) -> list[Path]:
        """The safetensors files that hold the weights, fetched if need be."""
        if named := self._named_weights():
            is_index = named.endswith(".json")
            return [self.need(name) for name in (_shard_names(self.need(named)) if is_index else [named])]
        sharded = isinstance(self.place, HubRepo) and self.place.cached(_INDEX)
        if not sharded and (whole := self.find(_WEIGHTS)):
            return [whole]
        if index := self.find(_INDEX):
            return [self.need(name) for name in _shard_names(index)]
        if isinstance(self.place, Path) and (loose := sorted(self.place.glob("*.safetensors"))):
            _refuse_rivals(loose)
            return loose
        raise self._no_weights()

    def missing(self, filename: str) -> Error:
        """The error for a file that is needed and was not found."""
        if isinstance(self.place, HubRepo) and self.place.unreachable and not self.place.lacks(filename):
            return self.place.not_cached(filename)
        return Error(f"{self.spec} has no {filename}", "name a whole model, as save_pretrained writes it")

    def need(self, filename: str) -> Path:
        """As `find`, for a file that the model must have."""
        if path := self.find(filename):
            return path
        raise self.missing(filename)

    def _named_weights(self) -> str | None:
        """The checkpoint that the config names, which transformers reads in place of the usual one."""
        # A folder of weights alone has no config.
        name = self.config.get("transformers_weights") if self.find("config.json") else None
        if name is not None and not (
            _is_inside(name) and name.endswith((".safetensors", ".safetensors.index.json"))
        ):
            raise Error(
                f"the transformers_weights of {self.spec} is {name!r:.80}, not one of its safetensors files",
                "correct it in config.json, or take it out",
            )
        return name

    def _no_weights(self) -> Error:
        if any(map(self.place.has if isinstance(self.place, HubRepo) else self.find, _PICKLES)):
            return Error(
                f"{self.spec} has only .bin weights, which are pickles that aotc does not read",
                "load it with transformers and call save_pretrained, which writes safetensors",
            )
        if isinstance(self.place, HubRepo) and self.place.unreachable:
            return self.place.not_cached("the weights")
        return Error(
            f"{self.spec} has no safetensors weights",
            "add model.safetensors, or give aotc.load a folder or a state dict as `weights`",
        )


def open_model(name: PathLike, trusted: bool = False) -> ModelFiles:
    """The model in this folder, else the one of this name on the hub. Nothing is read or fetched yet."""
    spec = os.fspath(name)
    if not spec.strip():
        raise UsageError("the model's name is empty", "name a folder, or a hub model as org/name")
    path = Path(os.path.abspath(os.path.expanduser(spec)))
    folder = path.parent if path.name == "config.json" and os.path.isfile(path) else path
    if os.path.isdir(folder):
        return ModelFiles(folder.name, spec, folder, trusted)
    if os.path.exists(path):
        raise Error(f"{spec} is a file, not a model's folder", "name the folder that holds config.json")
    repo = hub_repo(name.strip()) if isinstance(name, str) else None
    if repo is None:
        raise Error(
            f"{spec} is neither a folder here nor the name of a Hugging Face model",
            "name a folder that holds config.json, or a hub model as org/name",
        )
    shown = repo.name if repo.revision == "main" else f"{repo.name}@{repo.revision}"
    return ModelFiles(shown, spec, repo, trusted)


def _shard_names(index: Path) -> list[str]:
    contents = read_json(index, MAX_JSON_BYTES)
    shards = contents.get("weight_map") if isinstance(contents, dict) else None
    if not shards or not isinstance(shards, dict):
        raise Error(f"{index} has no weight_map", "copy the model again")
    for name in shards.values():
        if not _is_inside(name):
            raise Error(f"{index} names {name!r}, which is not a file of the model", "copy the model again")
    return sorted(set(shards.values()))


def _refuse_rivals(paths: list[Path]) -> None:
    """With no index, files that hold the same tensor are versions of a model, and not its shards."""
    holders: dict[str, Path] = {}
    for path in paths:
        for name in _tensor_names(path):
            if (first := holders.setdefault(name, path)) != path:
                raise Error(
                    f"{first} and {path.name} both hold {name}, and no index says which to read",
                    "keep one version in the folder, or give aotc.load one file as `weights`",
                )


def _tensor_names(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)))
        return sorted(header.keys() - {"__metadata__"})
    except (OSError, ValueError, RecursionError, AttributeError):
        return []  # Opening the file for its tensors says what is wrong with it.


def _is_inside(name: Any) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _too_deep(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_too_deep(item, depth - 1) for item in items)
