"""The runtime's half of the encoder family."""

from aotc.hf.file_groups import PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.encoder.model import Encoder
from aotc.runtime.tasks.family import FamilyRuntime, Flags, RunResult, check_flags

_LABELS_SHOWN = 5


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    if "input_ids" in rank.program("forward").variants[0].inputs:
        hold_tokenizer(files)
    else:
        files.hold(PROCESSOR)


def _run(model: Encoder, flags: Flags) -> list[RunResult]:
    return _classify(model, flags) if model.manifest.task == "classify" else _embed(model, flags)


def _classify(model: Encoder, flags: Flags) -> list[RunResult]:
    inputs = _inputs(model, flags, ("pair",))
    results = []
    for each, logits in zip(inputs, model.classify(inputs), strict=True):
        labels = model.rank_labels(logits)[:_LABELS_SHOWN]
        lines = [f"{label['score']:.4f}  {label['label']}" for label in labels]
        results.append(RunResult(str(each), {"labels": labels, "logits": logits.tolist()}, lines))
    return results


def _embed(model: Encoder, flags: Flags) -> list[RunResult]:
    inputs = _inputs(model, flags, ())
    return [
        RunResult(str(each), {"embedding": vector}, [" ".join(f"{value:.6g}" for value in vector)])
        for each, vector in zip(inputs, model.embed(inputs).tolist(), strict=True)
    ]


def _inputs(model: Encoder, flags: Flags, text_flags: tuple[str, ...]) -> list[str | tuple[str, str]]:
    """The image files, or else the one text or pair of texts. `text_flags` may come with a prompt."""
    if model.takes_images:
        check_flags(flags, "images")
        return list(flags["images"])
    check_flags(flags, "prompt", text_flags)
    return [(flags["prompt"], flags["pair"]) if "pair" in flags else flags["prompt"]]


RUNTIME = FamilyRuntime(Encoder, _hold_files, _run)
