"""Finds what follows the decoder's first tokens, a step at a time: greedily, by sampling, or with beams."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from aotc.runtime.device import open_device
from aotc.runtime.engine.choosing import changed_scores, record_logprobs
from aotc.runtime.engine.engine import Accept
from aotc.runtime.engine.request import Request, RequestState
from aotc.runtime.sampling.sampler import Mode, Sampler
from aotc.runtime.sampling.scores import narrow
from aotc.runtime.tasks.seq2seq.beams import Beams, best_continuations
from aotc.runtime.tasks.seq2seq.steps import Decoding, EncodedBatch

# A rule of the model itself. It is given the scores and each row's output so far, after all other rules.
Constraint: TypeAlias = Callable[[torch.Tensor, Sequence[list[int]]], torch.Tensor]


class EncodedRow(NamedTuple):
    """The row of an encoded batch that a request answers, and any rule of the model that its answer obeys."""

    encoded: EncodedBatch
    row: int
    constraint: Constraint | None


State: TypeAlias = RequestState[EncodedRow]


class TokenSearch:
    """Takes the likeliest token, or a sampled one, for each request. Finished ones stay in the batch."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self._rows = _DecoderRows(states)
        self._count = 0
        request = states[0].request
        self._mode, stepper = Mode.of(request.params), request.inputs.encoded.stepper
        self._device = open_device(stepper.device)
        if self._mode is not Mode.GREEDY:
            self._sampler = Sampler(self._device, len(states), stepper.vocab_size)
            self._slots = torch.arange(len(states), device=stepper.device)
            for slot, state in enumerate(states):
                self._sampler.assign(slot, state.request.params, state.request.key)

    def advance(self, accept: Accept[EncodedRow]) -> None:
        """Gives each request its next token."""
        logits = self._rows.decoding.logits()
        scores = self._rows.scores(logits)
        chosen = self._choose(scores)
        for record in record_logprobs(self._device, logits, chosen, self.states):
            record()
        tokens = chosen.tolist()
        for row, (state, best) in enumerate(zip(self.states, scores.amax(1).tolist(), strict=True)):
            # After a restart, the decoder first goes over the tokens that a request has already.
            if self._count < len(state.output):
                tokens[row] = state.output[self._count]
            else:
                accept(state, (tokens[row],), best)
        self._rows.decoding.append(tokens)
        self._count += 1

    def _choose(self, scores: torch.Tensor) -> torch.Tensor:
        if self._mode is Mode.GREEDY:
            return scores.argmax(1)
        positions = torch.full_like(self._slots, self._rows.prompt_length + self._count)
        return self._sampler.choose(scores, self._slots, positions, self._mode)


class BeamSearch:
    """Keeps `num_beams` rows for each request, which gets all its tokens at once when its search ends."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        request = states[0].request
        params = self._params = request.params
        self._rows = _DecoderRows([state for state in states for _ in range(params.num_beams)])
        self._beams = [Beams(state) for state in states]
        self._generator = None
        if params.seed is not None:
            device = request.inputs.encoded.stepper.device
            self._generator = torch.Generator(device).manual_seed(params.seed % 2**64)

    def advance(self, accept: Accept[EncodedRow]) -> None:
        """Extends every beam by a token."""
        totals = self._totals()
        found = best_continuations(totals, self._params, self._generator)
        bests = totals.amax((1, 2)).tolist()
        for state, beams, continuations, best in zip(self.states, self._beams, found, bests, strict=True):
            if state.finished:
                continue
            # -inf is no fault yet: an answer that was finished earlier may win.
            if math.isnan(best) or best == math.inf:
                accept(state, (), best)
            elif not beams.advance(continuations):
                score, tokens = beams.best()
                accept(state, tokens, score)
        if not all(state.finished for state in self.states):
            width, decoding = self._params.num_beams, self._rows.decoding
            decoding.reorder(
                [at * width + beam.parent for at, beams in enumerate(self._beams) for beam in beams.running]
            )
            decoding.append([beam.token for beams in self._beams for beam in beams.running])

    def _totals(self) -> torch.Tensor:
        """The score of each beam with each token after it, as `[requests, beams, vocabulary]`."""
        params, scores = self._params, self._rows.scores(self._rows.decoding.logits())
        if params.temperature:
            scores = narrow(scores, params, keep=max(2, 1 + len(params.eos_token_id)))
        if params.renormalize_logits:
            # A beam with no token left would otherwise become NaN.
            scores = scores.log_softmax(1).masked_fill_(scores.isneginf(), -torch.inf)
        so_far = scores.new_tensor([[beam.score for beam in beams.running] for beams in self._beams])
        return scores.view(*so_far.shape, -1) + so_far[:, :, None]


def mean_logprob(request: Request[EncodedRow], output: list[int]) -> float:
    """The mean log-probability of the tokens that a request was given, among those that were allowed."""
    params, total = request.params, 0.0
    rows = _DecoderRows([RequestState(0, request, request.inputs.encoded.stepper.context_length)])
    for token in output:
        scores = rows.scores(rows.decoding.logits())
        if params.temperature:
            scores = narrow(scores, params) * params.temperature
        total += scores.log_softmax(1)[0, token].item()
        rows.decoding.append([token])
    return total / max(len(output), 1)


class _DecoderRows:
    """The decoder's batch, with a row for each of `states`. They must be alike, as a batch's are."""

    def __init__(self, states: Sequence[State]) -> None:
        requests = [state.request for state in states]
        encoded, _, self._constraint = requests[0].inputs
        self.prompt_length = len(requests[0].prompt)
        self.decoding = Decoding(
            encoded, [each.inputs.row for each in requests], [each.prompt.tolist() for each in requests]
        )
        self._states = states
        self._has_beams = requests[0].params.num_beams > 1

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """The scores of each row's next token, after the rules. Those of beams are log-probabilities."""
        rows = self.decoding.rows
        scores = changed_scores(
            logits.float().log_softmax(1) if self._has_beams else logits, self._states, rows
        )
        if self._constraint:
            scores = self._constraint(scores, [row[self.prompt_length :] for row in rows])
        return scores
