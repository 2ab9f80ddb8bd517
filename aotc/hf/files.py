"""Opens a Hugging Face model, given as a folder or as a name on the hub."""

import contextlib
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from aotc.errors import Error, UsageError
from aotc.hf.hub import HubRepo, NotFetched, hub_repo
from aotc.platform.paths import PathLike
from aotc.platform.textfile import parse_json, read_bytes, read_json

MAX_CONFIG_BYTES = 16 << 20
MAX_CONFIG_DEPTH = 32
MAX_FILE_BYTES = 128 << 20
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = ("_config.json", "special_tokens_map.json", "chat_template.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


class File(NamedTuple):
    """The bytes of a file, and where they were read."""

    path: Path
    data: bytes


class BuiltTokenizer(NamedTuple):
    """The digest of the tokenizer files that a bundle's build had, and what transformers made of them.

    `rebuild` is the command that builds the bundle again with the files that are being loaded.
    """

    digest: str
    record: bytes | None
    rebuild: str


@dataclass(frozen=True)
class ModelFiles:
    """A model's files. `name` is for display, and `spec` is what the user typed, for hints.

    `trusted` is the caller's word that the model's remote code may run. No file can set it.
    `built` is set by a load, from its bundle.
    """

    name: str
    spec: str
    place: Path | HubRepo
    trusted: bool = False
    built: BuiltTokenizer | None = field(default=None, repr=False, compare=False)
    _held: dict[str, File | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The contents of config.json."""
        file = self.read("config.json")
        config = parse_json(file.data, file.path) if file else {}
        if isinstance(config, dict) and config.keys() <= {"__version__"} and self.find("modules.json"):
            raise Error(
                f"{self.spec} is a sentence-transformers model with no transformer at the top of its folder",
                "if it has one, load it with sentence-transformers and call save_pretrained, which moves it",
            )
        if file is None:
            raise self.missing("config.json")
        path = file.path
        if not isinstance(config, dict) or not config:
            raise Error(f"{path} is not a model's config", "it should be a JSON object with a model_type")
        if _too_deep(config, MAX_CONFIG_DEPTH):
            raise Error(f"{path} nests deeper than the limit of {MAX_CONFIG_DEPTH}", "copy it again")
        return config

    def find(self, filename: str) -> Path | None:
        """The model's file of this name, fetched if need be, or None if it has none.

        Raises NotFetched if only the hub could tell, and it is out of reach.
        """
        if isinstance(self.place, HubRepo):
            return self.place.find(filename)
        return self.place / filename if (self.place / filename).is_file() else None

    def read(self, filename: str) -> File | None:
        """As `find`, with the bytes of the file."""
        if filename in self._held:
            return self._held[filename]
        path = self.find(filename)
        limit = MAX_CONFIG_BYTES if filename == "config.json" else MAX_FILE_BYTES
        return File(path, read_bytes(path, limit)) if path else None

    def hold(self, filenames: Iterable[str]) -> None:
        """Reads these files now. From here on `read` and `json` give them as they are now, or as absent."""
        for filename in filenames:
            self._held[filename] = self.read(filename)

    def json(self, filename: str) -> Any:
        """The contents of a JSON file of the model's, or None if it has none."""
        file = self.read(filename)
        contents = parse_json(file.data, file.path) if file else None
        if file and filename.endswith(_SETTINGS) and not isinstance(contents, dict):
            raise UsageError(f"{file.path} is not a JSON object", "mend it, or copy it again")
        return contents

    def checkpoint(self) -> list[Path]:
        """The safetensors files that hold the weights, fetched if need be."""
        if named := self._named_weights():
            is_index = named.endswith(".json")
            return [self.need(name) for name in (_shard_names(self.need(named)) if is_index else [named])]
        sharded = isinstance(self.place, HubRepo) and self.place.cached(_INDEX)
        with contextlib.suppress(NotFetched):  # The error below names the weights, not one form of them.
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
            is_inside(name) and name.endswith((".safetensors", ".safetensors.index.json"))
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
    contents = read_json(index, MAX_FILE_BYTES)
    shards = contents.get("weight_map") if isinstance(contents, dict) else None
    if not shards or not isinstance(shards, dict):
        raise Error(f"{index} has no weight_map", "copy the model again")
    for name in shards.values():
        if not is_inside(name):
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
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.keys()
    except (OSError, safetensors.SafetensorError):
        return []  # Opening the file for its tensors says what is wrong with it.


def is_inside(name: object) -> bool:
    """Whether `name`, which one of a model's files gave, is a path within the model's folder."""
    return isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _too_deep(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_too_deep(item, depth - 1) for item in items)
