"""The runtime's half of the encoder-decoder family."""

from collections.abc import Iterator
from itertools import tee

from aotc.hf.file_groups import GENERATION, PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.runtime.io.completion import Completion
from aotc.runtime.rank import Rank
from aotc.runtime.sampling.config import check_names
from aotc.runtime.tasks.family import SAMPLING_FLAGS, FamilyRuntime, Flags, check_flags, sampling_options
from aotc.runtime.tasks.seq2seq.model import Seq2Seq
from aotc.runtime.tasks.seq2seq.whisper import OPTIONS


def _load(rank: Rank) -> Seq2Seq:
    assert rank.files is not None
    return Seq2Seq(rank, rank.files)


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    files.hold([GENERATION])
    if "input_ids" not in rank.program("encoder").variants[0].inputs:
        files.hold(PROCESSOR)
    hold_tokenizer(files)


def _run(model: Seq2Seq, flags: Flags) -> Iterator[Completion]:
    options = sampling_options(flags)
    if model.takes_audio:
        check_flags(flags, "audio", ("language", *SAMPLING_FLAGS))
        check_names(name for name in options if name not in OPTIONS)
        options = {"language": flags.get("language"), **options}
        return _parts(model, model.transcribe(flags["audio"], ids=True, **options))
    check_names(options)
    check_flags(flags, "prompt", ("chat", *SAMPLING_FLAGS))
    return model.stream(model.encode(flags["prompt"], chat="chat" in flags), details=True, **options)


def _parts(model: Seq2Seq, ids: Iterator[int]) -> Iterator[Completion]:
    """A transcription's text as it comes, and then all its ids."""
    ids, kept = tee(ids)
    for text in model.text_stream(ids):
        yield Completion(text, [], None, 0)
    yield Completion("", list(kept), "stop", 0)


RUNTIME = FamilyRuntime(_load, _hold_files, _run)
