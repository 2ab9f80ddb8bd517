"""Picks the files that go with the weights of a load, and reads all that the model will need of them."""

from dataclasses import replace

from aotc.cache.manifest import Manifest, read_attachment
from aotc.cache.miss import rebuild_command
from aotc.hf.file_groups import GENERATION, PROCESSOR, PROCESSOR_TEMPLATE, TunedFiles
from aotc.hf.files import BuiltTokenizer, ModelFiles
from aotc.hf.tokenizer_record import ATTACHMENT, hold_tokenizer
from aotc.runtime.io.tuned_config import DECODERS, check_same_model
from aotc.runtime.rank import Rank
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


def hold_files(rank: Rank, files: ModelFiles) -> None:
    """Fetches and reads the small files now, so that a later call needs neither the hub nor the folder."""
    task = rank.manifest.task
    files.hold(["config.json"])
    if task in (*DECODERS, "seq2seq"):
        files.hold([GENERATION])
    if task == "vision-language":
        files.hold([*PROCESSOR, PROCESSOR_TEMPLATE])
    elif task != "generate":
        inputs = rank.program("encoder" if task == "seq2seq" else "forward").variants[0].inputs
        if "input_ids" not in inputs:
            files.hold(PROCESSOR)
            if task != "seq2seq":
                return
    hold_tokenizer(files)
