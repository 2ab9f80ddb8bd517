"""Launches the kernel that `head_fusion.py` puts at the end of a piece."""

import math

import torch
import triton
from torch import Tensor
from torch.library import wrap_triton

from aotc.compiler.backend.gpu.kernels import heads as kernels
from aotc.compiler.backend.gpu.stored import flat


def split_heads(
    x: Tensor,
    counts: tuple[int, int, int],
    gains: tuple[Tensor | None, Tensor | None],
    epsilon: float,
    angles: tuple[Tensor, Tensor] | None,
    dtype: torch.dtype,
    in_parts: bool = False,
    *,
    overlap: bool,
) -> list[Tensor]:
    """The queries, keys and values in the rows of `x`, which have `counts` heads, as `[tokens, heads, size]`.

    Queries and keys are RMS-normed if they have `gains`, and then rotated by the cosines and sines `angles`.
    An `x` that is `in_parts` has a first dimension to add up.
    """
    x = x if in_parts else x[None]
    tokens, size = math.prod(x.shape[1:-1]), x.shape[-1] // sum(counts)
    results = [x.new_empty(tokens * count * size, dtype=dtype) for count in counts]
    tensors = map(flat, (x, *(angles or (None, None)), *gains))
    constants = {"PARTS": len(x), "HEADS": counts[0], "KV_HEADS": counts[1], "SIZE": size, "EPSILON": epsilon}
    constants |= {"ROTARY": angles[0].shape[-1] if angles else 0, "OVERLAP": int(overlap)}
    constants |= {"BLOCK": triton.next_power_of_2(size), "num_warps": 1}
    wrap_triton(kernels.split_heads)[tokens * sum(counts),](*tensors, *results, **constants)
    return [result.view(tokens, count, size) for result, count in zip(results, counts, strict=True)]
