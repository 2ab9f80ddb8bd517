"""Picks the files that go with the weights of a load, and reads all that the model will need of them."""

from dataclasses import replace

from aotc.bundle.config import ABSENT, changes, significant
from aotc.bundle.errors import UsageError
from aotc.bundle.file_groups import GENERATION, PROCESSOR, PROCESSOR_TEMPLATE, TunedFiles
from aotc.bundle.manifest import Manifest, read_attachment
from aotc.bundle.source import ModelFiles
from aotc.bundle.tokenizer_record import ATTACHMENT, hold_tokenizer
from aotc.runtime.rank import Rank
from cache_store import Store

_DECODERS = ("generate", "vision-language")


def files_for_load(
    store: Store, manifest: Manifest, files: ModelFiles, tuned: ModelFiles | None
) -> ModelFiles:
    """The model's files, or those of `tuned`, where other weights for it lie."""
    if tuned:
        _check_same_model(manifest, files, tuned)
        files = TunedFiles(tuned.name, tuned.spec, tuned.place, base=files)
    has_record = ATTACHMENT in manifest.attachments
    return replace(
        files, tokenizer_record=read_attachment(store, manifest, ATTACHMENT) if has_record else None
    )


def hold_files(rank: Rank, files: ModelFiles) -> None:
    """Fetches and reads the small files now, so that a later call needs neither the hub nor the folder."""
    task = rank.manifest.task
    files.hold(["config.json"])
    if task in (*_DECODERS, "seq2seq"):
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


def _check_same_model(manifest: Manifest, files: ModelFiles, tuned: ModelFiles) -> None:
    """Raises if the config beside the weights contradicts the one that the bundle computes with."""
    if not tuned.find("config.json"):
        return
    ours = manifest.identity.saved | significant(files.config)
    for name, built, wanted in changes(ours, significant(tuned.config)):
        if ABSENT not in (built, wanted) and not _is_harmless(name.rpartition(".")[2], manifest.task):
            raise UsageError(
                f"the config.json of {tuned.spec} has {name} = {wanted!r:.80}, "
                f"and the bundle of {files.name} was built with {built!r:.80}",
                "build that model, and load it by its own name",
            )


def _is_harmless(field: str, task: str) -> bool:
    """Whether a fine-tune may change this field of its config and still compute as its base does."""
    is_for_training = field == "problem_type" or field.endswith(
        ("dropout", "dropout_prob", "dropout_rate", "pdrop")
    )
    # A checkpoint may have been saved with another head, and a decoder is given no padding.
    return is_for_training or field == "architectures" or (field == "pad_token_id" and task in _DECODERS)
