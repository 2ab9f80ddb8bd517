"""Groups a token classifier's labels into entities, as transformers' token-classification pipeline does."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np
import torch

from aotc.errors import UsageError
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.tasks.encoder.windows import Window

# How the labels' probabilities for a word follow from those for its tokens. `simple` labels each token.
_STRATEGIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "simple": lambda rows: rows[0],
    "first": lambda rows: rows[0],
    "average": lambda rows: rows.mean(0),
    "max": lambda rows: rows[rows.max(1).argmax()],
}


class Entity(TypedDict):
    """Adjacent words with one label. `word` is `text[start:end]`, and `score` their mean probability."""

    word: str
    label: str
    score: float
    start: int
    end: int


class _Word(NamedTuple):
    label: str
    score: float
    start: int
    end: int


def pick_strategy(asked: object, tokenizer: Tokenizer) -> str:
    """The strategy that was asked for. The default labels whole words if the tokenizer marks them."""
    if asked is None:
        return "first" if tokenizer.marks_subwords else "simple"
    if not isinstance(asked, str) or asked.lower() not in _STRATEGIES:
        raise UsageError(
            f"there is no aggregation_strategy {asked!r:.80}", f"choose from {', '.join(_STRATEGIES)}"
        )
    return asked.lower()


def find_entities(
    text: str,
    scored: Sequence[tuple[Window, torch.Tensor]],
    names: Mapping[str, str],
    strategy: str,
    ignored: Collection[str],
) -> list[Entity]:
    """The entities of `text`, from the logits of each of its windows. `names` is the config's `id2label`."""
    found = [
        entity
        for window, logits in scored
        for entity in _entities(text, _words(window, logits, names, strategy))
        if entity["label"] not in ignored
    ]
    return _without_overlaps(found) if len(scored) > 1 else found


def _words(window: Window, logits: torch.Tensor, names: Mapping[str, str], strategy: str) -> Iterator[_Word]:
    tokens, rows = window.tokens, logits[window.first :].softmax(1).numpy()
    starts = [
        place
        for place, token in enumerate(tokens)
        if place == 0 or strategy == "simple" or not token.continues
    ]
    for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
        scores = _STRATEGIES[strategy](rows[start:stop])
        best = scores.argmax()
        label = names.get(str(best), f"LABEL_{best}")
        yield _Word(label, float(scores[best]), tokens[start].start, tokens[stop - 1].end)


def _entities(text: str, words: Iterator[_Word]) -> Iterator[Entity]:
    groups: list[list[_Word]] = []
    for word in words:
        if groups and not word.label.startswith("B-") and _kind(word) == _kind(groups[-1][-1]):
            groups[-1].append(word)
        else:
            groups.append([word])
    for group in groups:
        start, end, score = group[0].start, group[-1].end, fmean(word.score for word in group)
        label = group[0].label.split("-", 1)[-1]
        yield Entity(word=text[start:end], label=label, score=score, start=start, end=end)


def _kind(word: _Word) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where windows disagree, the longer entity is kept, and then the likelier."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (len(each["word"]), each["score"]))
        else:
            kept.append(entity)
    return kept
