"""Attention within runs of a flat batch of patches: whole images, or their windows."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from aotc.compat.private_torch import flash_attention
from aotc.runtime.device import Device

_WIDEST_FLASH_HEAD = 256


class Segments:
    """Runs of these `lengths`. Where `seen` is given, only the patches that it marks are attended to."""

    def __init__(self, lengths: np.ndarray, seen: np.ndarray | None, device: Device) -> None:
        # Where the runs of queries start, and under that those of keys.
        bounds = np.zeros((2, len(lengths) + 1), dtype=np.int32)
        bounds[:, 1:] = lengths.cumsum()
        self._keys = None
        if seen is not None:
            bounds[1, 1:] = seen.cumsum()[bounds[0, 1:] - 1]
            self._keys = device.upload(np.flatnonzero(seen))
        self._sizes = (bounds[:, 1:] - bounds[:, :-1]).T.tolist()
        self._longest = int(lengths.max())
        self._bounds: Sequence[torch.Tensor] = ()
        if device.torch.type == "cuda" and torch.cuda.get_device_capability(device.torch) >= (8, 0):
            self._bounds = device.upload(bounds).unbind()

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        """`[patches, heads, size]` in and out."""
        if self._keys is not None:
            k, v = k.index_select(0, self._keys), v.index_select(0, self._keys)
        size = q.shape[2]
        if self._bounds and q.dtype.itemsize == 2 and size % 8 == 0 and size <= _WIDEST_FLASH_HEAD:
            return flash_attention(q, k, v, self._bounds, self._longest, scale)
        return self._in_batches(q, k, v, scale)

    def _in_batches(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor:
        """One call for each stretch of equal runs."""
        parts, query, key = [], 0, 0
        for (queries, keys), stretch in itertools.groupby(self._sizes):
            count = len(list(stretch))
            taken = (q[query : query + count * queries], *[t[key : key + count * keys] for t in (k, v)])
            run_q, run_k, run_v = [t.unflatten(0, (count, -1)).transpose(1, 2) for t in taken]
            attended = scaled_dot_product_attention(run_q, run_k, run_v, scale=scale)
            parts.append(attended.transpose(1, 2).flatten(0, 1))
            query, key = query + count * queries, key + count * keys
        return parts[0] if len(parts) == 1 else torch.cat(parts)
