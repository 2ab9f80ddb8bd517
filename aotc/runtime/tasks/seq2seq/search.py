"""Finds what follows the decoder's first tokens: greedily, by sampling, or with beams."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch

from aotc.runtime.device import open_device
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.rules import Rules, apply_rules
from aotc.runtime.sampling.sampler import Mode, Sampler, noise_key
from aotc.runtime.sampling.scores import narrow, no_choice
from aotc.runtime.tasks.seq2seq.beams import Beams, best_candidates
from aotc.runtime.tasks.seq2seq.steps import Decoding, Encoded

# Yields the tokens that each answer has gained, as they become certain.
Progress: TypeAlias = Iterator[list[list[int]]]
# A model's own rule. It is given the scores and each row's answer so far, after all other rules.
Constraint: TypeAlias = Callable[[torch.Tensor, Sequence[list[int]]], torch.Tensor]


class Search:
    """A search for up to `most` tokens after each of `prompts`, which are equally long.

    `prompts` has the decoder's first tokens for some rows of `encoded`.
    """

    def __init__(
        self,
        encoded: Encoded,
        prompts: dict[int, list[int]],
        params: SamplingParams,
        most: int,
        constraint: Constraint | None = None,
    ) -> None:
        self._encoded, self._prompts, self._params, self._constraint = encoded, prompts, params, constraint
        self._device = encoded.stepper.device
        self._prefix = len(next(iter(prompts.values())))
        context = encoded.stepper.context_length
        self._asked, self._most = most, max(min(most, context - self._prefix), 0) if context else most
        length = self._prefix + self._most
        self._rules = {row: Rules(params, self._prefix, length, encoded.token_ids(row)) for row in prompts}

    def run(self) -> Progress:
        """Yields after every step or, with beams, once at the end."""
        if not self._most:
            return
        ended = [False] * len(self._prompts)
        for gained in self._with_beams() if self._params.num_beams > 1 else self._one_by_one():
            ended = [not tokens or tokens[-1] in self._params.eos_token_id for tokens in gained]
            yield gained
        if self._most < self._asked and not all(ended):
            length = self._prefix + self._most
            message = f"generation stopped after {self._most} new tokens: {length} is the context length"
            warnings.warn(message, stacklevel=3)

    def mean_logprob(self, row: int, answer: list[int]) -> float:
        """The mean log-probability of the tokens of an answer to `row`, among those that were allowed."""
        decoding, total = self._decoding([row]), 0.0
        for token in answer:
            scores = self._scores(decoding, [row])
            if self._params.temperature:
                scores = narrow(scores, self._params) * self._params.temperature
            total += scores.log_softmax(1)[0, token].item()
            decoding.append([token])
        return total / max(len(answer), 1)

    def _one_by_one(self) -> Progress:
        sources = list(self._prompts)
        decoding, choose = self._decoding(sources), self._chooser()
        going = [True] * len(sources)
        for position in range(self._prefix, self._prefix + self._most):
            scores = self._scores(decoding, sources)
            tokens = choose(scores, position).tolist()
            for best, live in zip(scores.amax(1).tolist(), going, strict=True):
                if live and not math.isfinite(best):
                    raise no_choice(best)
            yield [[token] if live else [] for token, live in zip(tokens, going, strict=True)]
            going = [
                live and t not in self._params.eos_token_id for t, live in zip(tokens, going, strict=True)
            ]
            if not any(going):
                return
            decoding.append(tokens)

    def _with_beams(self) -> Progress:
        params, width = self._params, self._params.num_beams
        sources = [row for row in self._prompts for _ in range(width)]
        decoding = self._decoding(sources)
        searches = [Beams(params, self._most) for _ in self._prompts]
        generator = None
        if params.seed is not None:
            generator = torch.Generator(self._device).manual_seed(params.seed % 2**64)
        while True:
            scores = self._scores(decoding, sources)
            if params.temperature:
                scores = narrow(scores, params, keep=max(2, 1 + len(params.eos_token_id)))
            if params.renormalize_logits:
                # A beam with no token left would otherwise become NaN.
                scores = scores.log_softmax(1).masked_fill_(scores.isneginf(), -torch.inf)
            so_far = scores.new_tensor([[beam.score for beam in each.running] for each in searches])
            totals = scores.view(len(searches), width, -1) + so_far[:, :, None]
            found = best_candidates(totals, params, generator)
            for each, candidates, best in zip(searches, found, totals.amax((1, 2)).tolist(), strict=True):
                if each.done:
                    continue
                if math.isnan(best) or best == math.inf:
                    raise no_choice(best)
                each.advance(candidates)
            if all(each.done for each in searches):
                break
            decoding.reorder(
                [at * width + beam.parent for at, each in enumerate(searches) for beam in each.running]
            )
            decoding.append([beam.token for each in searches for beam in each.running])
        yield [each.answer() for each in searches]

    def _decoding(self, sources: list[int]) -> Decoding:
        return Decoding(self._encoded, sources, [self._prompts[row] for row in sources])

    def _scores(self, decoding: Decoding, sources: list[int]) -> torch.Tensor:
        scores = decoding.logits()
        if self._params.num_beams > 1:
            scores = scores.float().log_softmax(1)
        scores = apply_rules(scores, [self._rules[row] for row in sources], decoding.rows)
        if self._constraint:
            scores = self._constraint(scores, [row[self._prefix :] for row in decoding.rows])
        return scores

    def _chooser(self) -> Callable[[torch.Tensor, int], torch.Tensor]:
        params, count, mode = self._params, len(self._prompts), Mode.of(self._params)
        if mode is Mode.GREEDY:
            return lambda scores, position: scores.argmax(1)
        sampler = Sampler(open_device(self._device), count, self._encoded.stepper.vocab_size)
        seed = int(torch.randint(1 << 62, (), device="cpu")) if params.seed is None else params.seed
        for seat in range(count):
            sampler.assign(seat, params, noise_key(seed, np.array([seat])))
        seats = torch.arange(count, device=self._device)
        return lambda scores, position: sampler.choose(scores, seats, torch.full_like(seats, position), mode)
