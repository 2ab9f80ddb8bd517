"""Finds and compares the Python files that come with a Hugging Face model. Nothing here runs them.

Among a bundle's sources such a file is `./name.py`, or `org/repo/name.py` if another repository holds it.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from aotc.bundle.config import ABSENT
from aotc.bundle.hub import NotFetched, hub_repo
from aotc.bundle.lookup import Difference
from aotc.bundle.manifest import Identity, Manifest
from aotc.bundle.source import ModelFiles
from aotc.bundle.sources import file_digest, model_sources

FLAG = "--trust-remote-code, or trust_remote_code=True in Python"
_FILE = re.compile(r"(.+)/([\w-]+\.py)")


def offers_code(files: ModelFiles) -> bool:
    """Whether the config names a config or model class of the model's own."""
    named = files.config.get("auto_map")
    return isinstance(named, dict) and any(key.startswith(("AutoConfig", "AutoModel")) for key in named)


def has_own_code(manifest: Manifest) -> bool:
    """Whether a bundle was traced from its model's own code, and not from transformers' class."""
    return bool(model_sources(manifest.identity.sources))


def find_code(files: ModelFiles, name: str) -> Path | None:
    """The code file of this name, fetched if need be, or None if there is none to be had."""
    match = _FILE.fullmatch(name)
    home = match and (files if match[1] == "." else hub_repo(match[1]))
    try:
        return home.find(match[2]) if match and home else None
    except NotFetched:
        return None


def code_differences(built: Identity, files: ModelFiles, building: bool) -> Iterator[Difference]:
    """How the model's code differs from what a bundle was traced from. A load can do without the files."""
    recorded, wanted = model_sources(built.sources), files.trusted and offers_code(files)
    if building and bool(recorded) != wanted:
        yield Difference("trust_remote_code", bool(recorded), wanted)
        return
    for name, then in recorded.items():
        path = find_code(files, name)
        now = file_digest(path) if path else None
        if now != then and (now or building):
            yield Difference(f"source of {name}", then[:12], now[:12] if now else ABSENT)
