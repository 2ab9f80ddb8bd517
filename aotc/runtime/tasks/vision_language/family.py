"""The runtime's half of the vision-language family."""

from collections.abc import Iterator

from aotc.hf.file_groups import PROCESSOR, PROCESSOR_TEMPLATE
from aotc.hf.files import ModelFiles
from aotc.runtime.io.completion import Completion
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.decoder import family as decoder
from aotc.runtime.tasks.family import FamilyRuntime, Flags, sampling_options
from aotc.runtime.tasks.vision_language.model import VisionLanguage


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    files.hold([*PROCESSOR, PROCESSOR_TEMPLATE])
    decoder.hold_files(rank, files)


def _run(model: VisionLanguage, flags: Flags) -> Iterator[Completion]:
    if "images" not in flags:
        return decoder.run(model, flags)
    decoder.prepare_run(model, flags, ("images",))
    images, options = list(flags["images"]), sampling_options(flags)
    return model.stream(
        flags["prompt"], images=images, ids=True, details=True, chat="chat" in flags, **options
    )


RUNTIME = FamilyRuntime(VisionLanguage, _hold_files, _run)
