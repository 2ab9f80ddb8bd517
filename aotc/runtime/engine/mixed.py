"""Joins each layer's two captured cuts, for a step in which decodes come before prompts."""

from functools import partial
from typing import Any

import torch

from aotc.layers.interface import RunCut
from aotc.layers.table import find_layer
from aotc.runtime.engine.backbone import BoundCuts


def mixed_cuts(prefills: BoundCuts, decodes: BoundCuts, is_decode: torch.Tensor) -> BoundCuts:
    """Runs `decodes` on as many first rows as `is_decode` has, and keeps their results where that is true.

    The others of those rows belong to prompts. `decodes` must have the spare slot for them.
    """
    return {
        kind: partial(_run_both, prefill, decodes[kind], is_decode, find_layer(kind).token_inputs)
        for kind, prefill in prefills.items()
    }


def _run_both(
    prefill: RunCut, decode: RunCut, is_decode: torch.Tensor, token_inputs: int, *args: Any
) -> torch.Tensor:
    out, count = prefill(*args), len(is_decode)
    decoded = decode(*[tensor[:count] for tensor in args[:token_inputs]], *args[token_inputs:])
    torch.where(is_decode.view(-1, *[1] * (out.dim() - 1)), decoded, out[:count], out=out[:count])
    return out
