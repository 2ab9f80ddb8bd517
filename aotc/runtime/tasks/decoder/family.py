"""The runtime's half of the decoder family."""

from collections.abc import Iterator

from aotc.hf.file_groups import GENERATION
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.runtime.rank import Rank
from aotc.runtime.sampling.config import check_names
from aotc.runtime.tasks.decoder.model import Decoder
from aotc.runtime.tasks.family import SAMPLING_FLAGS, FamilyRuntime, Flags, check_flags, sampling_options


def hold_files(rank: Rank, files: ModelFiles) -> None:
    """Reads the generation config and the tokenizer."""
    files.hold([GENERATION])
    hold_tokenizer(files)


def prepare_run(model: Decoder, flags: Flags, more: tuple[str, ...] = ()) -> None:
    """Checks the flags, among which `more` may be, and loads the adapter that they name."""
    check_names(sampling_options(flags))
    check_flags(flags, "prompt", ("chat", "lora", *SAMPLING_FLAGS, *more))
    if "lora" in flags:
        model.load_lora(flags["lora"])


def run(model: Decoder, flags: Flags) -> Iterator[int]:
    """The tokens that follow the prompt."""
    prepare_run(model, flags)
    return model.stream(model.encode(flags["prompt"], chat="chat" in flags), **sampling_options(flags))


RUNTIME = FamilyRuntime(Decoder, hold_files, run)
