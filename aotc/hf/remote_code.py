"""Finds the Python files that come with a Hugging Face model. Nothing here runs them.

Among a bundle's sources such a file is `./name.py`, or `org/repo/name.py` if another repository holds it.
"""

import re
from pathlib import Path

from aotc.hf.files import ModelFiles
from aotc.hf.hub import NotFetched, hub_repo

FLAG = "--trust-remote-code, or trust_remote_code=True in Python"
_FILE = re.compile(r"(.+)/([\w-]+\.py)")


def offers_code(files: ModelFiles) -> bool:
    """Whether the config names a config or model class in remote code."""
    named = files.config.get("auto_map")
    return isinstance(named, dict) and any(key.startswith(("AutoConfig", "AutoModel")) for key in named)


def find_code(files: ModelFiles, name: str) -> Path | None:
    """The code file of this name, fetched if need be, or None if there is none to be had."""
    match = _FILE.fullmatch(name)
    home = match and (files if match[1] == "." else hub_repo(match[1]))
    try:
        return home.find(match[2]) if match and home else None
    except NotFetched:
        return None
