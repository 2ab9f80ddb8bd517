"""Imports the classes that a Hugging Face model's remote code defines. Only this runs such code."""

import re
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel, dynamic_module_utils

from aotc.cache.source_digests import file_digest
from aotc.errors import BuildError
from aotc.hf.files import ModelFiles
from aotc.hf.remote_code import find_code, offers_code

ATTACH_INSTEAD = "load it with transformers, then use aotc.build(model, ...) and aotc.attach(model)"
_CONFIG, _DECODER = "AutoConfig", "AutoModelForCausalLM"
_REFERENCE = re.compile(r"(?:(.+?)--)?([\w-]+)\.(\w+)")


@dataclass(frozen=True)
class RemoteClasses:
    """A decoder's class, any class for its config, and the digest of each file that they need."""

    model: type[PreTrainedModel]
    config: type[PreTrainedConfig] | None
    sources: dict[str, str]


def remote_classes(files: ModelFiles) -> RemoteClasses | None:
    """The classes of the model's remote code, if it has any and the caller trusts them."""
    if not (files.trusted and offers_code(files)):
        return None
    named = files.config["auto_map"]
    if _DECODER not in named:
        raise BuildError(
            f"the code of {files.spec} has no {_DECODER}, and only a decoder's is built by name",
            ATTACH_INSTEAD,
        )
    sources: dict[str, str] = {}
    config = _import(files, named[_CONFIG], PreTrainedConfig, sources) if _CONFIG in named else None
    return RemoteClasses(_import(files, named[_DECODER], PreTrainedModel, sources), config, sources)


def _import(files: ModelFiles, reference: object, base: type, sources: dict[str, str]) -> type:
    match = _REFERENCE.fullmatch(str(reference))
    if match is None:
        raise BuildError(
            f"the auto_map of {files.spec} holds {reference!r:.80}", "write it as file.Class in config.json"
        )
    folder = _gather(files, match[1] or ".", match[2], sources).parent
    try:
        cls = dynamic_module_utils.get_class_from_dynamic_module(f"{match[2]}.{match[3]}", str(folder))
    except Exception as error:  # Whatever the model's code raises.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise BuildError(
            f"{reference} of {files.spec} cannot be imported: {type(error).__name__}: {cause}",
            "install the packages, and the release of transformers, that it was written for",
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise BuildError(f"{reference} of {files.spec} is not a {base.__name__}", "check config.json")
    return cls


def _gather(files: ModelFiles, home: str, module: str, sources: dict[str, str]) -> Path:
    """Fetches a module's file and those that it imports from beside it, and records their digests."""
    name = f"{home}/{module}.py"
    path = find_code(files, name)
    if path is None:
        raise files.missing(name.removeprefix("./"))
    if name not in sources:
        sources[name] = file_digest(path)
        for imported in dynamic_module_utils.get_relative_imports(path):
            _gather(files, home, imported, sources)
    return path
