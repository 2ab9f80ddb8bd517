"""The bookkeeping of beam search for one input, with the scores and stopping rules of transformers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from aotc.runtime.engine.request import Inputs, RequestState
from aotc.runtime.sampling.params import SamplingParams

# The score of a beam that only fills a place. Unlike -inf, it still ranks above a banned token.
_DEAD = -1e9
_STRONGEST_PENALTY = 50.0  # keeps a length to this power within a float


class Continuation(NamedTuple):
    """A token after the beam `parent`, and the sum of their log-probabilities."""

    score: float
    parent: int
    token: int


def best_continuations(
    totals: torch.Tensor, params: SamplingParams, generator: torch.Generator | None
) -> list[list[Continuation]]:
    """Each input's best or drawn continuations, best first. `totals` is `[inputs, beams, vocabulary]`."""
    vocab_size, flat = totals.shape[2], totals.flatten(1)
    # Enough to fill every beam again, even if each one's best tokens all end it.
    count = min(max(2, 1 + len(params.eos_token_id)) * params.num_beams, flat.shape[1])
    if params.temperature:
        # What torch.multinomial draws without replacement, but a NaN trips no assertion on a GPU.
        noise = torch.empty_like(flat).exponential_(generator=generator)
        drawn = (flat.softmax(1) / noise).topk(count).indices
        scores, order = flat.gather(1, drawn).sort(descending=True)
        places = drawn.gather(1, order)
    else:
        scores, places = flat.topk(count)
    return [
        [Continuation(score, *divmod(place, vocab_size)) for score, place in zip(*row, strict=True)]
        for row in zip(scores.tolist(), places.tolist(), strict=True)
    ]


class Beams:
    """The running beams of one input and its best finished answers."""

    def __init__(self, state: RequestState[Inputs]) -> None:
        params = self._params = state.request.params
        self._most, self._finish_reason = state.limit, state.finish_reason
        # The beams start equal, so only the first may have continuations.
        self.running = [Continuation(_DEAD if beam else 0.0, beam, 0) for beam in range(params.num_beams)]
        self._answers: list[list[int]] = [[] for _ in self.running]
        self._finished: list[tuple[float, list[int]]] = []

    def advance(self, candidates: Sequence[Continuation]) -> bool:
        """Takes one step's candidates, best first, and says whether the search goes on, as `running`."""
        width, count = self._params.num_beams, len(self._answers[0]) + 1

        def ends(each: Continuation) -> bool:
            return self._finish_reason(count, each.token) is not None

        for each in filter(ends, candidates[:width]):
            if (score := self._penalized(each.score, count)) > _DEAD:
                self._finished.append((score, [*self._answers[each.parent], each.token]))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]
        going = [each._replace(score=each.score + _DEAD) if ends(each) else each for each in candidates]
        self.running = sorted(going, key=lambda each: -each.score)[:width]
        self._answers = [[*self._answers[each.parent], each.token] for each in self.running]
        return not all(map(ends, candidates)) and self._may_improve(count)

    def best(self) -> tuple[float, list[int]]:
        """The score and the tokens of the best finished answer. The score is -inf if there is none."""
        return self._finished[0] if self._finished else (-math.inf, [])

    def _may_improve(self, count: int) -> bool:
        params = self._params
        is_full = len(self._finished) == params.num_beams
        if is_full and params.early_stopping is True:
            return False
        # A positive penalty favours length, so a beam's score could be best at the very end.
        length = self._most if params.early_stopping == "never" and params.length_penalty > 0 else count
        return self._penalized(self.running[0].score, length) > (self._finished[-1][0] if is_full else _DEAD)

    def _penalized(self, score: float, length: int) -> float:
        return score / length ** min(
            max(self._params.length_penalty, -_STRONGEST_PENALTY), _STRONGEST_PENALTY
        )
