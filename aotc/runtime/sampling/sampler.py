"""Chooses each sequence's next token on the device, from its own seed and position alone."""

import hashlib
from collections.abc import Mapping
from enum import IntEnum
from typing import TypeAlias

import numpy as np
import torch

from aotc.layers.kernels import Launch
from aotc.layers.sampling import GOLDEN, MIX_A, MIX_B
from aotc.ops.dispatch import dtype_name
from aotc.runtime.device import Device
from aotc.runtime.sampling.nucleus import ValueCounts, lowest_on_host
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.scores import log_min_p, lowest_kept

_RUN = 128  # divides the usual vocabularies
_MANY_GREEDY_ROWS = 16  # from here on, a GPU's kernel finds the likeliest tokens sooner than torch does
_ROWS_AT_ONCE = 64  # bounds the memory that the scores of a large vocabulary take

NoiseKey: TypeAlias = tuple[int, int]
NO_NOISE: NoiseKey = (0, 0)  # for a request that samples nothing


class Mode(IntEnum):
    """How much work choosing a token needs. Each mode also serves those before it.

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


def fresh_seed() -> int:
    """A seed from torch's generator, so that `torch.manual_seed` fixes it."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def noise_key(seed: int, prompt: np.ndarray) -> NoiseKey:
    """Two 32-bit numbers that fix a request's noise. The prompt counts, so that one seed serves many."""
    digest = hashlib.blake2b(f"{seed:x}:".encode() + prompt.tobytes(), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little", signed=True), int.from_bytes(
        digest[4:], "little", signed=True
    )


class Sampler:
    """Holds each slot's settings on the device. With no running state, a step can be captured or redone.

    `kernels` has the bundle's sampling kernel for each dtype. Without one, torch's operators do its work.
    """

    def __init__(
        self, device: Device, slots: int, vocab_size: int, kernels: Mapping[str, Launch] | None = None
    ) -> None:
        self._kernels = kernels or {}
        self._device = device
        self._vocab_size = vocab_size
        greedy = self._row(SamplingParams(), NO_NOISE)
        self._settings = device.upload(np.tile(greedy, (slots + 1, 1)))
        self._random_slots: set[int] = set()
        self._value_counts: ValueCounts | None = None
        self._token_keys = device.upload(np.arange(vocab_size, dtype=np.int32) * np.int32(GOLDEN))

    def _row(self, params: SamplingParams, key: NoiseKey) -> np.ndarray:
        top_k = min(params.top_k, self._vocab_size) or self._vocab_size
        # A sum of probabilities can round to more than 1.
        top_p = params.top_p if params.top_p < 1 else 2.0
        return np.array([params.temperature, top_k, top_p, log_min_p(params), *key], dtype=np.float64)

    def assign(self, slot: int, params: SamplingParams, key: NoiseKey) -> None:
        """Records the settings of the request that takes `slot`."""
        # A slot starts as greedy, and one greedy request after another needs no copy to the device.
        if params.temperature or slot in self._random_slots:
            self._random_slots.add(slot)
            self._device.write(self._settings[slot], self._row(params, key))
        if not params.temperature:
            self._random_slots.discard(slot)

    def choose(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        mode: Mode,
        best: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The next token for each row of `logits`. Each row's greatest logit is written to `best`.

        Where that is not finite the token means nothing, but it is in the vocabulary.
        """
        best = logits.new_empty(len(logits)) if best is None else best
        kernel = self._kernels.get(dtype_name(logits.dtype))
        if kernel and (mode is not Mode.GREEDY or (logits.is_cuda and len(logits) >= _MANY_GREEDY_ROWS)):
            tokens, tops = kernel([_aligned(logits), self._settings, _aligned(slots), _aligned(positions)])
            best.copy_(tops)
            return tokens
        likeliest = greatest(logits, best) if logits.is_cuda else _argmax(logits, best)
        if mode is Mode.GREEDY:
            return likeliest
        blocks = [slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(logits), _ROWS_AT_ONCE)]
        return torch.cat(
            [self._draw(logits[at], best[at], likeliest[at], slots[at], positions[at], mode) for at in blocks]
        )

    def _draw(
        self,
        logits: torch.Tensor,
        best: torch.Tensor,
        likeliest: torch.Tensor,
        slots: torch.Tensor,
        positions: torch.Tensor,
        mode: Mode,
    ) -> torch.Tensor:
        temperature, top_k, top_p, lowest, *key = self._settings.index_select(0, slots).split(1, dim=1)
        divisor = temperature.float().clamp(min=1e-20)
        scores = (logits.float() - best[:, None]).div_(divisor)
        lowest = lowest.float()
        if mode is Mode.FILTERED:
            lowest = lowest.maximum(self._lowest_kept(logits, scores, best, divisor, top_k.long(), top_p))
        first, second, positions = key[0].int(), key[1].int(), positions.int()[:, None]
        # Gumbel-max. Unlike a search of cumulative sums, it rarely notices how a batch rounded the logits.
        if mode is Mode.FILTERED and (few := self._few_kept(scores, lowest, temperature)) is not None:
            rows, tokens = few
            noise = _gumbel(self._token_keys[tokens], first[rows, 0], second[rows, 0], positions[rows, 0])
            noisy = scores[rows, tokens].add_(noise)
            drawn = torch.from_numpy(scores.fill_(-torch.inf).index_put_(few, noisy).numpy().argmax(1))
        else:
            scores.masked_fill_(scores < lowest, -torch.inf)
            drawn = scores.add_(_gumbel(self._token_keys, first, second, positions)).argmax(-1)
        return torch.where(temperature[:, 0] > 0, drawn, likeliest)

    def _lowest_kept(
        self,
        logits: torch.Tensor,
        scores: torch.Tensor,
        best: torch.Tensor,
        temperature: torch.Tensor,
        top_k: torch.Tensor,
        top_p: torch.Tensor,
    ) -> torch.Tensor:
        if not self._device.can_capture:
            return lowest_on_host(scores, top_k, top_p)
        if logits.element_size() > 2:
            return lowest_kept(scores, top_k, top_p)
        # A step runs once before it is captured, so this is in no graph's memory.
        self._value_counts = self._value_counts or ValueCounts(logits.dtype, logits.device)
        return self._value_counts.lowest(logits, best[:, None], temperature, top_k, top_p)

    def _few_kept(
        self, scores: torch.Tensor, lowest: torch.Tensor, temperature: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The rows and tokens that may be drawn, if the host can list them and most need no noise."""
        if self._device.can_capture:
            return None
        places = np.flatnonzero(scores.numpy() >= lowest.masked_fill(temperature == 0, 0).numpy())
        if len(places) > scores.numel() // 4:
            return None
        rows, tokens = np.divmod(places, scores.shape[1])
        return torch.from_numpy(rows), torch.from_numpy(tokens)


def _gumbel(
    token_keys: torch.Tensor, first: torch.Tensor, second: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """Noise from a hash of the token, the request's key and the position, which broadcast together."""
    bits = token_keys ^ first
    bits = bits.bitwise_xor_(bits >> 16).mul_(MIX_A).add_(second + positions * GOLDEN)
    for multiplier in (MIX_B, MIX_A):
        bits = bits.bitwise_xor_(bits >> 15).mul_(multiplier)
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    # log1p keeps the precision of small values, which give the large noise that lets a rare token win.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as compiled code expects it: contiguous, and on a 16-byte boundary."""
    is_fit = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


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
