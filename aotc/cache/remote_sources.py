"""Compares the remote code that a bundle was traced from with the code that its model has now."""

from collections.abc import Iterator

from aotc.cache.lookup import Difference
from aotc.cache.manifest import Identity, Manifest
from aotc.cache.source_digests import file_digest, model_sources
from aotc.hf.config import ABSENT
from aotc.hf.files import ModelFiles
from aotc.hf.remote_code import find_code, offers_code


def has_remote_code(manifest: Manifest) -> bool:
    """Whether a bundle was traced from its model's remote code, and not from transformers' class."""
    return bool(model_sources(manifest.identity.sources))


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
