"""Picks the files that go with the weights of a load."""

from dataclasses import replace

from aotc.cache.manifest import Manifest, read_attachment
from aotc.cache.miss import rebuild_command
from aotc.hf.file_groups import TunedFiles
from aotc.hf.files import BuiltTokenizer, ModelFiles
from aotc.hf.tokenizer_record import ATTACHMENT
from aotc.runtime.io.tuned_config import check_same_model
from cache_store import Store


def files_for_load(
    store: Store, manifest: Manifest, files: ModelFiles, tuned: ModelFiles | None
) -> ModelFiles:
    """The model's files, or those of `tuned`, where other weights for it lie."""
    if tuned:
        check_same_model(manifest, files, tuned)
        files = TunedFiles(tuned.name, tuned.spec, tuned.place, base=files)
    record = read_attachment(store, manifest, ATTACHMENT) if ATTACHMENT in manifest.attachments else None
    rebuild = rebuild_command(store, manifest, files.spec)
    if tuned:
        rebuild += "  # then load that model by its own name"
    return replace(files, built=BuiltTokenizer(manifest.identity.tokenizer, record, rebuild))
