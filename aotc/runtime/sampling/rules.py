"""Changes the next token's scores as the settings ask, in the order of transformers' logits processors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from aotc.runtime.device import open_device
from aotc.runtime.sampling.params import SamplingParams, Tokens

Ids: TypeAlias = Sequence[int] | np.ndarray
_Numbers: TypeAlias = float | list[float]  # one for all of some tokens, or one for each


class Rules:
    """The rules of one sequence, whose first `prefix` tokens are given and which ends at `length` tokens.

    `source` is what the `encoder_` settings look at: the encoder's token ids, or a decoder's prompt. Rules
    keep no state, so beams may share them and a step may be run again.
    """

    def __init__(self, params: SamplingParams, prefix: int, length: int, source: Ids = ()) -> None:
        self.params = params
        self.source = np.asarray(source, dtype=np.int64)
        self._prefix, self._length = prefix, length
        newest = params.min_new_tokens
        self._shortest = params.min_length if newest is None else prefix + newest
        # A forced first token moves the beginning on by one.
        self._beginning = 2 if prefix == 1 and params.forced_bos_token_id else prefix

    def __bool__(self) -> bool:
        """Whether any rule can change a score."""
        return self._is_active

    @cached_property
    def _is_active(self) -> bool:
        params = self.params
        return bool(
            params.repetition_penalty != 1
            or params.presence_penalty
            or params.frequency_penalty
            or params.logit_bias
            or params.encoder_repetition_penalty != 1
            or params.no_repeat_ngram_size
            or params.encoder_no_repeat_ngram_size
            or params.bad_words_ids
            or params.sequence_bias
            or params.suppress_tokens
            or params.begin_suppress_tokens
            or (params.forced_bos_token_id and self._prefix == 1)
            or params.forced_eos_token_id
            or params.remove_invalid_values
            or (params.eos_token_id and params.exponential_decay_length_penalty)
            or (params.eos_token_id and self._shortest > self._prefix)
        )

    def biases(self, tokens: np.ndarray) -> tuple[Ids, list[float]]:
        """The tokens that are biased, or would end a biased word after `tokens`, and what each one gains."""
        if not self.params.logit_bias and not self.params.sequence_bias:
            return (), []
        added: dict[int, float] = defaultdict(float, self.params.logit_bias)
        for token, bias in self._biased_words.endings(tokens):
            added[token] += bias
        return list(added), list(added.values())

    def counted(self, tokens: np.ndarray) -> Ids:
        """The tokens whose presence and frequency change their scores: those of the answer so far."""
        return tokens[self._prefix :] if self.params.presence_penalty or self.params.frequency_penalty else ()

    def banned(self, tokens: np.ndarray) -> list[int]:
        """The tokens that cannot follow `tokens`, unless they are forced."""
        params = self.params
        return [
            *_repeating(tokens, tokens, params.no_repeat_ngram_size),
            *_repeating(tokens, self.source, params.encoder_no_repeat_ngram_size),
            *(token for token, _ in self._bad_words.endings(tokens)),
            *(params.eos_token_id if len(tokens) < self._shortest else ()),
        ]

    def forced(self, count: int) -> Tokens:
        """The only tokens that can follow `count` others, if there are such."""
        if count == self._length - 1 and self.params.forced_eos_token_id:
            return self.params.forced_eos_token_id
        return self.params.forced_bos_token_id if count == 1 else ()

    def urge_to_end(self, count: int) -> float:
        """The share of its own size that an end token's score gains after `count` tokens."""
        start, factor = self.params.exponential_decay_length_penalty or (count, 1.0)
        past = count - self._prefix - start
        if past <= 0:
            return 0.0
        with np.errstate(over="ignore"):
            return float(np.clip(np.float64(factor) ** past - 1, -1e30, 1e30))

    def suppressed(self, count: int) -> Tokens:
        """The tokens that cannot follow `count` others, whatever else holds."""
        at_first = self.params.begin_suppress_tokens if count == self._beginning else ()
        return self.params.suppress_tokens + at_first

    @cached_property
    def _bad_words(self) -> "_Words":
        # transformers lets a word that is only an end token through.
        ends = {(token,) for token in self.params.eos_token_id}
        return _Words((word, 0.0) for word in self.params.bad_words_ids if word not in ends)

    @cached_property
    def _biased_words(self) -> "_Words":
        return _Words(self.params.sequence_bias)


def apply_rules(scores: torch.Tensor, rules: Sequence[Rules], rows: Sequence[Ids]) -> torch.Tensor:
    """A float32 copy of `scores`, with each row changed by its own rules, given all its tokens so far.

    The scores are logits, or the log-probabilities of beams. The host never waits for the device.
    """
    edits = _Edits(scores)
    pairs = enumerate(zip(rules, rows, strict=True))
    ruled = [(row, rule, np.asarray(tokens, dtype=np.int64)) for row, (rule, tokens) in pairs if rule]
    edits.add([(row, *rule.biases(tokens)) for row, rule, tokens in ruled])
    edits.penalize([(row, rule.source, 1 / rule.params.encoder_repetition_penalty) for row, rule, _ in ruled])
    edits.penalize([(row, tokens, rule.params.repetition_penalty) for row, rule, tokens in ruled])
    edits.charge([(row, rule.counted(tokens)) for row, rule, tokens in ruled], [r.params for r in rules])
    edits.fill([(row, rule.banned(tokens)) for row, rule, tokens in ruled], -torch.inf)
    forced = [(row, only) for row, rule, tokens in ruled if (only := rule.forced(len(tokens)))]
    for row, _ in forced:
        edits.scores[row].fill_(-torch.inf)
    edits.fill(forced, 0.0)
    for row, rule, _ in ruled:
        if rule.params.remove_invalid_values:
            edits.scores[row].nan_to_num_()
    edits.lift(
        [(row, rule.params.eos_token_id, rule.urge_to_end(len(tokens))) for row, rule, tokens in ruled]
    )
    edits.fill([(row, rule.suppressed(len(tokens))) for row, rule, tokens in ruled], -torch.inf)
    return edits.scores


class _Words:
    """Words of one token or more, each with a number, found by all of their tokens but the last."""

    def __init__(self, words: Iterable[tuple[Tokens, float]]) -> None:
        self._by_start: dict[Tokens, list[tuple[int, float]]] = defaultdict(list)
        for word, number in words:
            self._by_start[word[:-1]].append((word[-1], number))
        self._sizes = sorted({len(start) for start in self._by_start})

    def endings(self, tokens: np.ndarray) -> Iterator[tuple[int, float]]:
        """Each token that would complete a word after `tokens`, with that word's number."""
        for size in self._sizes:
            if size <= len(tokens):
                yield from self._by_start.get(tuple(tokens[len(tokens) - size :].tolist()), ())


def _repeating(tokens: np.ndarray, text: np.ndarray, size: int) -> list[int]:
    """The tokens that would make the last `size` tokens a run that `text` has already."""
    if not size or len(text) < size or len(tokens) < size - 1:
        return []
    runs = sliding_window_view(text, size)
    return runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1].tolist()


class _Edits:
    """Changes some tokens' scores in each of some rows, with a few operators for all the rows together."""

    def __init__(self, scores: torch.Tensor) -> None:
        self.scores = scores.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self._flat = self.scores.view(-1)
        self._upload = open_device(scores.device).upload

    def fill(self, parts: Sequence[tuple[int, Ids]], value: float) -> None:
        if found := self._find([(row, tokens, value) for row, tokens in parts]):
            self._flat.index_fill_(0, self._upload(found[0]), value)

    def add(self, parts: Sequence[tuple[int, Ids, list[float]]]) -> None:
        if found := self._find(parts):
            self._add(*found)

    def charge(self, parts: Sequence[tuple[int, Ids]], params: Sequence[SamplingParams]) -> None:
        """Takes its row's presence penalty from each token, and the frequency penalty for each time."""
        if found := self._find([(row, tokens, 0.0) for row, tokens in parts]):
            places, counts = np.unique(found[0], return_counts=True)
            rows = places // self.scores.shape[1]
            presence = np.array([each.presence_penalty for each in params])[rows]
            frequency = np.array([each.frequency_penalty for each in params])[rows]
            self._add(places, -(presence + frequency * counts).astype(np.float32))

    def penalize(self, parts: Sequence[tuple[int, Ids, float]]) -> None:
        if found := self._find([(row, tokens, penalty) for row, tokens, penalty in parts if penalty != 1]):
            places, penalties = map(self._upload, found)
            old = self._flat.index_select(0, places)
            self._scale(places, old, torch.where(old < 0, old * penalties, old / penalties))

    def lift(self, parts: Sequence[tuple[int, Ids, float]]) -> None:
        if found := self._find([(row, tokens, share) for row, tokens, share in parts if share]):
            places, shares = map(self._upload, found)
            old = self._flat.index_select(0, places)
            self._scale(places, old, old + old.abs() * shares)

    def _add(self, places: np.ndarray, gains: np.ndarray) -> None:
        at = self._upload(places)
        self._flat.index_copy_(0, at, self._flat.index_select(0, at) + self._upload(gains))

    def _scale(self, places: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> None:
        """A finite score stays finite, since an infinite one would pass for a fault of the model."""
        self._flat.index_copy_(0, places, torch.where(old.isfinite(), new.nan_to_num_(), old))

    def _find(self, parts: Sequence[tuple[int, Ids, _Numbers]]) -> tuple[np.ndarray, np.ndarray] | None:
        """The flat places of the rows' tokens, and their numbers. Tokens outside the vocabulary have none."""
        parts = [part for part in parts if len(part[1])]
        if not parts:
            return None
        rows, ids, given = zip(*parts, strict=True)
        width, counts = self.scores.shape[1], [len(each) for each in ids]
        tokens = np.concatenate(ids, dtype=np.int64)
        places = np.repeat(np.array(rows) * width, counts) + tokens
        is_each = isinstance(given[0], list)
        numbers = (
            np.concatenate(given, dtype=np.float32) if is_each else np.array(given, np.float32).repeat(counts)
        )
        valid = (tokens >= 0) & (tokens < width)
        if not valid.all():
            places, numbers = places[valid], numbers[valid]
        return (places, numbers) if len(places) else None
