"""Whisper's timestamp tokens: where they may stand, and how much of a window they show to be finished."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

# A timestamp counts the encoder's positions, and its convolutions make one position of two frames.
_FRAMES_PER_TIMESTAMP = 2


@dataclass(frozen=True)
class Timestamps:
    """Tokens from `first` up are times in a window. A segment is a time, some text and a later time.

    `end` is the end token, which follows every token of text. `latest_start` limits a window's first time.
    """

    first: int
    end: int
    latest_start: int | None

    def constrain(self, scores: torch.Tensor, answers: Sequence[list[int]]) -> torch.Tensor:
        """Leaves in `scores` only the tokens that continue each answer as a run of segments."""
        scores[:, self.first - 1] = -torch.inf  # <|notimestamps|>
        for row, answer in zip(scores, answers, strict=True):
            for banned in self._banned(answer):
                row[banned] = -torch.inf
        # Many times share the chance that a segment ends here, so together they stand against each word.
        chances = scores.log_softmax(1)
        time_wins = chances[:, self.first :].logsumexp(1) > chances[:, : self.first].amax(1)
        scores[:, : self.first].masked_fill_(time_wins[:, None], -torch.inf)
        return scores

    def _banned(self, answer: list[int]) -> list[slice]:
        if not answer:
            too_late = [] if self.latest_start is None else [slice(self.first + self.latest_start + 1, None)]
            return [slice(self.first), *too_late]
        latest = next((token for token in reversed(answer) if token >= self.first), self.first - 1)
        if answer[-1] < self.first:
            return [slice(self.first, latest + 1)]
        if len(answer) == 1 or answer[-2] >= self.first:  # A segment has just opened, and needs text.
            return [slice(self.first, None)]
        # A segment has just closed. The next may open at the same time.
        return [slice(self.end), slice(self.first, latest)]

    def finished(self, answer: list[int], frames: int) -> tuple[list[list[int]], int]:
        """The segments to keep of the answer to a window of `frames`, and the frames that they cover.

        A last segment that the window's end cut off is dropped, but for its opening time, and is heard again.
        """
        openings = self._openings(answer)
        if not openings:
            return [answer], frames
        if answer[-2] < self.first <= answer[-1]:
            ends, covered = [*openings, len(answer)], frames
        else:
            ends = [*openings[:-1], openings[-1] + 1]
            # Covering nothing would repeat this window for ever.
            covered = (answer[openings[-1] - 1] - self.first) * _FRAMES_PER_TIMESTAMP or frames
        return [answer[start:end] for start, end in zip([0, *ends], ends, strict=False)], covered

    def certain(self, answer: list[int]) -> list[int]:
        """The start of an unfinished answer that `finished` keeps, whatever follows."""
        openings = self._openings(answer)
        return answer[: openings[-1] + 1] if openings else answer

    def _openings(self, answer: list[int]) -> list[int]:
        """Where each segment but the first opens: at the second of two times."""
        return [
            at for at in range(1, len(answer)) if answer[at - 1] >= self.first and answer[at] >= self.first
        ]

    def as_context(self, segment: list[int]) -> list[int]:
        """A kept segment, without the time that opened a dropped one."""
        return segment[:-1] if len(segment) > 2 and segment[-2] >= self.first else segment
