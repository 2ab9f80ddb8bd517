"""The runtime's half of the decoder family."""

from collections.abc import Iterator
from typing import Any

from aotc.hf.file_groups import GENERATION, PROCESSOR, PROCESSOR_TEMPLATE
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.ir.specs.programs import BackboneSpec
from aotc.runtime.io.completion import Completion
from aotc.runtime.rank import Rank
from aotc.runtime.sampling.config import check_names
from aotc.runtime.tasks.decoder.media import refuse_media
from aotc.runtime.tasks.decoder.model import Decoder
from aotc.runtime.tasks.decoder.text_only import TextOnly
from aotc.runtime.tasks.family import SAMPLING_FLAGS, FamilyRuntime, Flags, check_flags, sampling_options


def hold_files(rank: Rank, files: ModelFiles) -> None:
    """Reads the generation config, the tokenizer and any processor's chat template."""
    files.hold([GENERATION, *PROCESSOR, PROCESSOR_TEMPLATE] if _omits_towers(rank) else [GENERATION])
    hold_tokenizer(files)


def prepare_run(model: Decoder, flags: Flags, more: tuple[str, ...] = ()) -> None:
    """Checks the flags, among which `more` may be, and loads the adapter that they name."""
    check_names(sampling_options(flags))
    check_flags(flags, "prompt", ("chat", "lora", *SAMPLING_FLAGS, *more))
    if "lora" in flags:
        model.load_lora(flags["lora"])


def run(model: Decoder, flags: Flags) -> Iterator[Completion]:
    """The parts of what follows the prompt."""
    prepare_run(model, flags)
    ids = model.encode(flags["prompt"], chat="chat" in flags)
    return model.stream(ids, details=True, **sampling_options(flags))


def _omits_towers(rank: Rank) -> bool:
    return rank.program("backbone").spec_as(BackboneSpec).omits_towers


def _load(rank: Rank, **options: Any) -> Decoder:
    return (TextOnly if _omits_towers(rank) else Decoder)(rank, **options)


def _run_on_text(model: Decoder, flags: Flags) -> Iterator[Completion]:
    if isinstance(model, TextOnly):
        refuse_media(flags, omits_towers=True)
    return run(model, flags)


RUNTIME = FamilyRuntime(_load, hold_files, _run_on_text)
