"""Works out the log-probabilities of given tokens, and of the likeliest ones beside them."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from aotc.runtime.device import Device

_ROWS_AT_ONCE = 64  # bounds the memory that float32 copies of a large vocabulary take


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before any temperature, filter or rule.

    `top` has that of each of the likeliest tokens in its place, by id, with the likeliest first.
    """

    token_id: int
    logprob: float
    top: dict[int, float]


def read_logprobs(
    device: Device, logits: torch.Tensor, tokens: torch.Tensor, counts: Sequence[int]
) -> Callable[[], list[Logprob]]:
    """Starts to score a token in each row of `logits`, with `counts` others. The result waits for that."""
    most = min(max(counts), logits.shape[1])
    ids, values = [], []
    for rows, given in zip(logits.split(_ROWS_AT_ONCE), tokens[:, None].split(_ROWS_AT_ONCE), strict=True):
        scores = rows.log_softmax(1, dtype=torch.float32)
        ids.append(torch.cat([given, scores.topk(most).indices], 1) if most else given)
        values.append(scores.gather(1, ids[-1]))
    # One copy takes both to the host, with the floats as their bits.
    wait = device.read(torch.cat([torch.cat(ids).int(), torch.cat(values).view(torch.int32)]).flatten())

    def finish() -> list[Logprob]:
        both = wait()
        floats = array("f", array("i", both[len(both) // 2 :]).tobytes()).tolist()
        entries = []
        for row, count in enumerate(counts):
            first = row * (most + 1)
            top = slice(first + 1, first + 1 + min(count, most))
            entries.append(
                Logprob(both[first], floats[first], dict(zip(both[top], floats[top], strict=True)))
            )
        return entries

    return finish
