"""Picks the span of a context that a question-answering model finds likeliest."""

from collections.abc import Sequence
from typing import TypedDict

import torch

from aotc.errors import UsageError
from aotc.runtime.tasks.encoder.windows import Window

# The length of the inputs on which such models are trained.
WINDOW = 384


class Answer(TypedDict):
    """`answer` is `context[start:end]`. `score` is the probability of its start times that of its end."""

    answer: str
    score: float
    start: int
    end: int


def best_answer(
    context: str, scored: Sequence[tuple[Window, torch.Tensor]], longest: int, may_be_empty: bool
) -> Answer:
    """The best span of up to `longest` tokens, widened to whole words.

    Each window comes with two rows of logits: for the start of the answer, and for its end.
    """
    if type(longest) is not int or longest < 1:
        raise UsageError(f"max_answer_len cannot be {longest!r:.80}", "give a number of tokens, 1 or more")
    answers, nothing = [], []
    for window, logits in scored:
        inside = logits[:, window.first : window.first + len(window.tokens)]
        # A model points at the leading special token to say that this window holds no answer.
        lead = logits[:, :1] if window.has_lead else torch.full((2, 1), -torch.inf)
        starts, ends = torch.cat([lead, inside], 1).softmax(1)
        nothing.append(float(starts[0] * ends[0]))
        spans = starts[1:].outer(ends[1:]).triu().tril(min(longest, len(starts)) - 1)
        first, last = divmod(int(spans.argmax()), len(spans))
        start, end = window.tokens[first].word_start, window.tokens[last].word_end
        answers.append(Answer(answer=context[start:end], score=float(spans.max()), start=start, end=end))
    if may_be_empty:
        answers.append(Answer(answer="", score=min(nothing), start=0, end=0))
    return max(answers, key=lambda each: each["score"])
