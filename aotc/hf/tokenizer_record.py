"""Lists a tokenizer's files, and keeps what transformers made of them under their digests."""

import fnmatch
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from aotc.errors import Error
from aotc.hf.as_folder import clean_contents
from aotc.hf.file_groups import NAMED_TEMPLATE, TOKENIZER, VOCABULARIES
from aotc.hf.files import ModelFiles, is_inside
from aotc.hf.hub import HubRepo, NotFetched

ATTACHMENT = "tokenizer"
# Raised when a record comes to mean something else. A load passes over any other, and asks transformers.
_FORMAT = 2
# The fields of config.json by which AutoTokenizer picks a class and mends it.
_CONFIG_FIELDS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
# transformers saves how a tokenizer was fetched, and sets that anew whenever it reads one.
_PROVENANCE = re.compile(rb'^  "(?:is_local|local_files_only)": (?:true|false),\n', re.MULTILINE)


@dataclass(frozen=True)
class TokenizerSettings:
    """What one of transformers' tokenizers adds to its backend, which is a `tokenizers.Tokenizer`.

    The three `python_` flags say where its class does more than that, so that transformers has to run.
    """

    special_tokens: dict[str, str]
    special_ids: list[int]
    chat_template: str | None
    max_length: int | None
    truncation_side: str
    gives_token_types: bool
    split_special_tokens: bool
    tidies_spaces: bool
    python_encode: bool
    python_decode: bool
    python_chat: bool
    gives_mask: bool = True
    padding_side: str = "right"
    tool_template: str | None = None


def hold_tokenizer(files: ModelFiles) -> list[str]:
    """Fetches and reads the tokenizer's files. Returns the names that were looked for, found or not."""
    names = [*TOKENIZER, *_versioned_names(files)]
    files.hold(names)
    unknown = []
    for name in (*VOCABULARIES, NAMED_TEMPLATE):
        try:
            files.hold([name])
            names.append(name)
        except NotFetched as error:
            unknown.append(error)
    # Only transformers knows which vocabularies a class reads. Making the tokenizer raises if one is unknown.
    if unknown and not any(files.read(name) for name in names if name in ("tokenizer.json", *VOCABULARIES)):
        raise unknown[0]
    return names


def has_tokenizer(files: ModelFiles | None) -> bool:
    """Whether the model has any file of a tokenizer."""
    return files is not None and any(map(files.read, hold_tokenizer(files)))


def tokenizer_digest(files: ModelFiles) -> str:
    """A hash of what the model's tokenizer is made from. It is empty if there is none, or none to be read."""
    try:
        sources = _sources(files, ()) if has_tokenizer(files) else None
    except Error:  # A build needs no tokenizer. A load reads the files again, and names the fault.
        return ""
    return hashlib.sha256(json.dumps(sources, sort_keys=True).encode()).hexdigest()[:16] if sources else ""


def is_listed(files: ModelFiles, patterns: Sequence[str]) -> bool:
    """Whether the model is among the repositories that AutoTokenizer treats specially, by name."""
    name = files.place.name.lower() if isinstance(files.place, HubRepo) else ""
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def write_record(
    forms: Sequence[ModelFiles], patterns: Sequence[str], settings: TokenizerSettings, backend: str
) -> bytes:
    """The attachment that stands for the tokenizer of each of `forms`. `backend` is as in tokenizer.json."""
    sources = [_sources(files, patterns) for files in forms]
    record = {"sources": sources, "patterns": list(patterns), "settings": asdict(settings)}
    return json.dumps({"format": _FORMAT, **record, "backend": backend}, ensure_ascii=False).encode()


def read_record(files: ModelFiles) -> tuple[TokenizerSettings, str] | None:
    """The settings and the backend that the build recorded, if it saw the very same files."""
    record = json.loads((files.built and files.built.record) or b"{}")
    if record.get("format") != _FORMAT or _sources(files, record["patterns"]) not in record["sources"]:
        return None
    return TokenizerSettings(**record["settings"]), record["backend"]


def _sources(files: ModelFiles, patterns: Sequence[str]) -> dict[str, object]:
    contents = clean_contents(files, hold_tokenizer(files))
    if settings := contents["tokenizer_config.json"]:
        contents["tokenizer_config.json"] = _PROVENANCE.sub(b"", settings)
    return {
        **{name: hashlib.sha256(data).hexdigest() for name, data in contents.items() if data is not None},
        **{name: files.config.get(name) for name in _CONFIG_FIELDS},
        "is_listed": is_listed(files, patterns),
    }


def _versioned_names(files: ModelFiles) -> list[str]:
    """The files that tokenizer_config.json offers in place of tokenizer.json, for some releases."""
    files.hold(["tokenizer_config.json"])
    file = files.read("tokenizer_config.json")
    if file is None or b"fast_tokenizer_files" not in file.data:
        return []
    offered = files.json("tokenizer_config.json").get("fast_tokenizer_files") or ()
    return [name for name in offered if is_inside(name)]
