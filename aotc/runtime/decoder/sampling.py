"""Chooses each sequence's next token on the device, from its own seed and position alone."""

import hashlib
import math
from dataclasses import dataclass
from enum import IntEnum
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from aotc.bundle.errors import UsageError
from aotc.runtime.device import Cpu
from aotc.runtime.generation.params import SamplingParams
from aotc.runtime.generation.scores import log_min_p, lowest_kept

# Odd multipliers that mix well, as signed 32-bit numbers: MurmurHash3's two, and the golden ratio.
_MIX_A, _MIX_B, _GOLDEN = -2048144789, -1028477387, -1640531527
_RUN = 128  # divides the usual vocabularies
_ROWS_AT_ONCE = 64  # bounds the memory that sorting a large vocabulary takes


class Mode(IntEnum):
    """How much work a choice needs. Each mode also serves those before it.

    A `RULED` step only keeps its logits. Rules need the tokens before, so the host chooses once it has them.
    """

    GREEDY = 0
    RANDOM = 1
    FILTERED = 2
    RULED = 3

    @classmethod
    def of(cls, params: SamplingParams) -> "Mode":
        """The least that a `Sampler` needs for these settings."""
        if not params.temperature:
            return cls.GREEDY
        return cls.FILTERED if params.top_k or params.top_p < 1 else cls.RANDOM


@dataclass(frozen=True)
class Sampling(SamplingParams):
    """How to choose. A `temperature` of 0 is greedy, and a `top_k` of 0 or `top_p` of 1 is off."""

    @property
    def mode(self) -> Mode:
        return Mode.of(self)


def is_integer(value: Any) -> bool:
    """Whether `value` is a whole number, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling:
    """The caller's choices. `top_k` or `top_p` alone samples at temperature 1."""

    def is_number(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool)

    def refuse(name: str, value: Any, wanted: str) -> UsageError:
        return UsageError(f"{name} must be {wanted}, not {value!r}", f"correct {name}, or leave it out")

    if temperature is not None and not (is_number(temperature) and 0 <= temperature < math.inf):
        raise refuse("temperature", temperature, "a number from 0 up")
    if top_k is not None and not (is_integer(top_k) and top_k >= 0):
        raise refuse("top_k", top_k, "a whole number from 0 up")
    if top_p is not None and not (is_number(top_p) and 0 < top_p <= 1):
        raise refuse("top_p", top_p, "above 0 and at most 1")
    if seed is not None and not is_integer(seed):
        raise refuse("seed", seed, "a whole number")
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    # Past these bounds the choice no longer changes, but float32 would overflow.
    temperature = min(max(temperature, 1e-20), 1e20) if temperature else 0
    return Sampling(float(temperature), int(top_k or 0), float(top_p or 1))


def noise_key(seed: int, prompt: np.ndarray) -> tuple[int, int]:
    """Two 32-bit numbers that fix a request's noise. The prompt counts, so that one seed serves many."""
    digest = hashlib.blake2b(f"{seed:x}:".encode() + prompt.tobytes(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little", signed=True), int.from_bytes(
        digest[4:], "little", signed=True
    )


class Sampler:
    """Holds each seat's choices on the device. With no running state, a step can be captured or redone."""

    def __init__(self, device: Cpu, seats: int, vocab_size: int) -> None:
        self._device = device
        self._vocab_size = vocab_size
        greedy = self._row(SamplingParams(), (0, 0))
        self._settings = device.upload(np.tile(greedy, (seats + 1, 1)))
        self._token_keys = device.upload(np.arange(vocab_size, dtype=np.int32) * np.int32(_GOLDEN))

    def _row(self, sampling: SamplingParams, key: tuple[int, int]) -> np.ndarray:
        top_k = min(sampling.top_k, self._vocab_size) or self._vocab_size
        # A sum of probabilities can round to more than 1.
        top_p = sampling.top_p if sampling.top_p < 1 else 2.0
        return np.array([sampling.temperature, top_k, top_p, log_min_p(sampling), *key], dtype=np.float64)

    def assign(self, seat: int, sampling: SamplingParams, key: tuple[int, int]) -> None:
        """Records the choices of the request that takes `seat`."""
        self._device.write(self._settings[seat], self._row(sampling, key))

    def choose(
        self,
        logits: torch.Tensor,
        seats: torch.Tensor,
        positions: torch.Tensor,
        mode: Mode,
        best: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The next token for each row of `logits`. Each row's greatest logit is written to `best`.

        Where that is not finite the token means nothing, but it is in the vocabulary.
        """
        best = logits.new_empty(len(logits)) if best is None else best
        likeliest = greatest(logits, best) if logits.is_cuda else _argmax(logits, best)
        if mode is Mode.GREEDY:
            return likeliest
        blocks = [slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(logits), _ROWS_AT_ONCE)]
        return torch.cat(
            [self._draw(logits[at], best[at], likeliest[at], seats[at], positions[at], mode) for at in blocks]
        )

    def _draw(
        self,
        logits: torch.Tensor,
        best: torch.Tensor,
        likeliest: torch.Tensor,
        seats: torch.Tensor,
        positions: torch.Tensor,
        mode: Mode,
    ) -> torch.Tensor:
        temperature, top_k, top_p, lowest, *key = self._settings.index_select(0, seats).split(1, dim=1)
        scores = (logits.float() - best[:, None]).div_(temperature.float().clamp(min=1e-20))
        lowest = lowest.float()
        if mode is Mode.FILTERED:
            lowest = lowest.maximum(lowest_kept(scores, top_k.long(), top_p))
        scores.masked_fill_(scores < lowest, -torch.inf)
        # Gumbel-max. Unlike a search of cumulative sums, it rarely notices how a batch rounded the logits.
        drawn = scores.add_(self._gumbel(key[0].int(), key[1].int(), positions.int()[:, None])).argmax(-1)
        return torch.where(temperature[:, 0] > 0, drawn, likeliest)

    def _gumbel(self, first: torch.Tensor, second: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Noise for each row and token, from a hash of the key, the position and the token."""
        bits = self._token_keys ^ first
        bits = bits.bitwise_xor_(bits >> 16).mul_(_MIX_A).add_(second + positions * _GOLDEN)
        for multiplier in (_MIX_B, _MIX_A):
            bits = bits.bitwise_xor_(bits >> 15).mul_(multiplier)
        uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
        # log1p keeps the precision of small values, which give the large noise that lets a rare token win.
        return uniform.neg_().log1p_().neg_().log_().neg_()


def greatest(logits: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
    """`argmax` of each row, whose value goes to `best`.

    It takes two passes: on a GPU, one pass leaves a whole row to a single block.
    """
    if logits.shape[1] % _RUN:
        return _argmax(logits, best)
    tops, places = logits.view(len(logits), -1, _RUN).max(-1)
    run = _argmax(tops, best)[:, None]
    return places.gather(1, run).add_(run, alpha=_RUN)[:, 0]


def _argmax(logits: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
    places = logits.new_empty(len(logits), dtype=torch.int64)
    torch.max(logits, -1, out=(best, places))
    return places
