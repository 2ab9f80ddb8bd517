"""The runtime's half of the encoder family."""

from aotc.hf.file_groups import PROCESSOR
from aotc.hf.files import ModelFiles
from aotc.hf.tokenizer_record import hold_tokenizer
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.batches import embedding_results
from aotc.runtime.tasks.encoder.model import Encoder
from aotc.runtime.tasks.family import FamilyRuntime, Flags, RunResult, check_flags

_LABELS_SHOWN = 5


def _hold_files(rank: Rank, files: ModelFiles) -> None:
    if "input_ids" in rank.program("forward").variants[0].inputs:
        hold_tokenizer(files)
    else:
        files.hold(PROCESSOR)


def _run(model: Encoder, flags: Flags) -> list[RunResult]:
    if model.finds_answers:
        return _answer(model, flags)
    if model.finds_entities:
        return _entities(model, flags)
    return _classify(model, flags) if model.manifest.task == "classify" else _embed(model, flags)


def _answer(model: Encoder, flags: Flags) -> list[RunResult]:
    check_flags(flags, "context", ("prompt",))
    check_flags(flags, "prompt", ("context",))
    found = model.answer(flags["prompt"], flags["context"])
    line = f"{found['score']:.4f}  {found['start']}:{found['end']}  {_on_one_line(found['answer'])}"
    return [RunResult(flags["prompt"], dict(found), [line])]


def _entities(model: Encoder, flags: Flags) -> list[RunResult]:
    check_flags(flags, "prompt")
    (found,) = model.entities([flags["prompt"]])
    lines = [
        f"{each['score']:.4f}  {each['label']}  {each['start']}:{each['end']}  {_on_one_line(each['word'])}"
        for each in found
    ]
    return [RunResult(flags["prompt"], {"entities": found}, lines or ["no entities"])]


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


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
    return embedding_results(inputs, model.embed(inputs))


def _inputs(model: Encoder, flags: Flags, text_flags: tuple[str, ...]) -> list[str | tuple[str, str]]:
    """The image files, or else the one text or pair of texts. `text_flags` may come with a prompt."""
    if model.takes_images:
        check_flags(flags, "images")
        return list(flags["images"])
    check_flags(flags, "prompt", text_flags)
    return [(flags["prompt"], flags["pair"]) if "pair" in flags else flags["prompt"]]


RUNTIME = FamilyRuntime(Encoder, _hold_files, _run)
