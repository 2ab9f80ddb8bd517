"""Finds each row's lowest score that passes `top_k` and then `top_p`, without sorting the vocabulary.

Both ways give what `scores.lowest_kept` does. A score is a logit less its row's best, over the temperature.
"""

import numpy as np
import torch

_PATTERNS = 1 << 16


def lowest_on_host(scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Ranks only the few scores that can be kept. Their number varies, so no graph can hold this."""
    values, counts, shares = scores.numpy(), top_k.numpy(), top_p.numpy()
    width = values.shape[1]
    has_k, has_p = counts < width, shares < 1
    lowest = np.full((len(values), 1), -np.inf, dtype=np.float32)
    if has_k.any():
        ranked = _greatest(values, counts[has_k].max())
        lowest = np.where(has_k, np.take_along_axis(ranked, np.where(has_k, counts - 1, 0), 1), lowest)
    if has_p.any():
        weights = torch.exp(scores).numpy()
        total = (weights * (values >= lowest) if has_k.any() else weights).sum(1, keepdims=True)
        # The tokens below this floor weigh less than `1 - top_p` together, so none of them is needed.
        floor = np.where(has_p, (1 - shares) * total / width, np.inf).astype(np.float32)
        needed = np.count_nonzero((weights >= floor) & (values >= lowest), axis=1)[:, None]
        ranked = _greatest(values, max(needed.max(), 1))
        short_of_p = (np.exp(ranked).cumsum(1, dtype=np.float64) < shares * total).sum(1, keepdims=True)
        last = np.minimum(short_of_p, needed - 1).clip(0)
        lowest = np.where(has_p, np.take_along_axis(ranked, last, 1), lowest)
    return torch.from_numpy(lowest)


def _greatest(values: np.ndarray, count: int) -> np.ndarray:
    """The `count` greatest of each row, the greatest first."""
    return np.sort(np.partition(values, -count, axis=1)[:, -count:], axis=1)[:, ::-1]


class ValueCounts:
    """For logits of 16 bits: counts the tokens that have each possible value, whose order is known."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # Positive numbers rise with their bits, and negative ones fall.
        half = _PATTERNS // 2
        falling = np.concatenate([np.arange(half)[::-1], np.arange(half, _PATTERNS)])
        values = torch.from_numpy(falling.astype(np.uint16)).view(dtype).float()
        self._falling = torch.from_numpy(falling).to(device)
        self._values = values.masked_fill(values.isnan(), 0).to(device)
        self._one = torch.ones((), dtype=torch.int32, device=device)

    def lowest(
        self,
        logits: torch.Tensor,
        best: torch.Tensor,
        temperature: torch.Tensor,
        top_k: torch.Tensor,
        top_p: torch.Tensor,
    ) -> torch.Tensor:
        """The lowest score that each row keeps. All but `logits` are columns."""
        counts = self._one.new_zeros(len(logits), _PATTERNS)
        counts.scatter_add_(1, logits.view(torch.uint16).long(), self._one.expand_as(logits))
        counts = counts.index_select(1, self._falling)
        # No token has a value above the best, whose weight would overflow.
        ranked = (self._values - best.float()).div_(temperature).clamp_(max=0)
        last_of_k = torch.searchsorted(counts.cumsum(1, dtype=torch.int32), top_k.int())
        weights = ranked.exp().mul_(counts).cumsum_(1)
        last_of_p = torch.searchsorted(weights, weights.gather(1, last_of_k) * top_p.float())
        return ranked.gather(1, torch.minimum(last_of_k, last_of_p))
