"""What surrounds the choice of a token when requests have rules, grammars or log-probabilities."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from aotc.runtime.device import Device
from aotc.runtime.engine.request import Inputs, RequestState
from aotc.runtime.sampling.grammar import apply_grammars
from aotc.runtime.sampling.logprobs import read_logprobs
from aotc.runtime.sampling.rules import Ids, apply_rules


def changed_scores(
    logits: torch.Tensor, states: Sequence[RequestState[Inputs]], tokens: Sequence[Ids]
) -> torch.Tensor:
    """A float32 copy of `logits`, each row changed by its request's rules and grammar, given its `tokens`."""
    scores = apply_rules(logits, [state.rules for state in states], tokens)
    matchers = {
        row: state.matcher for row, state in enumerate(states) if state.matcher and not state.finished
    }
    if matchers:
        apply_grammars(scores, matchers)
    return scores


def record_logprobs(
    device: Device, logits: torch.Tensor, chosen: torch.Tensor, states: Sequence[RequestState[Inputs]]
) -> list[Callable[[], None]]:
    """Starts to score the chosen tokens of the requests that ask for it, if any do.

    The result writes the scores to their reports. It must be called just before the tokens are accepted.
    """
    counts = {row: n for row, state in enumerate(states) if (n := state.request.params.logprobs) is not None}
    if not counts:
        return []
    if len(counts) < len(states):
        rows = device.upload(np.array(list(counts)))
        logits, chosen = logits.index_select(0, rows), chosen.index_select(0, rows)
    wait = read_logprobs(device, logits, chosen, list(counts.values()))

    def record() -> None:
        for row, entry in zip(counts, wait(), strict=True):
            # An interrupted step may have left an entry whose token was lost.
            states[row].report.logprobs[len(states[row].output) :] = [entry]

    return [record]
