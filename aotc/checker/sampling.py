"""Runs a sampling kernel beside torch's operators, which must draw the same tokens."""

import ctypes
import itertools
from functools import partial

import numpy as np
import torch

from aotc.compiler.check.compare import form_difference, value_difference
from aotc.compiler.check.trials import Wrong
from aotc.layers.kernels import Launch
from aotc.layers.sampling import SamplingSpec
from aotc.runtime.device import open_device
from aotc.runtime.sampling.kernels import sample_on_cpu
from aotc.runtime.sampling.params import SamplingParams
from aotc.runtime.sampling.sampler import Mode, Sampler, noise_key

_PARAMS = (
    SamplingParams(),
    SamplingParams(1.0),
    SamplingParams(1.5, min_p=0.2),
    SamplingParams(2.0, top_k=5),
    SamplingParams(1.0, top_p=0.8),
    SamplingParams(0.7, top_p=0.1),
    SamplingParams(3.0, top_k=40, top_p=0.5),
)
_SPREADS = (0.5, 4.0)
_POSITIONS = (0, 5, 70_000)


def check_library(library: ctypes.CDLL) -> None:
    """Raises `Wrong` if the CPU's kernel, which serves any width, differs from torch's operators."""
    check(SamplingSpec(3001, "float32"), partial(sample_on_cpu, library), torch.device("cpu"))


def check(spec: SamplingSpec, launch: Launch, device: torch.device) -> None:
    """Raises `Wrong` if the kernel for `spec` differs from torch's operators."""
    cases = list(itertools.product(_PARAMS, _SPREADS))
    logits = torch.randn(len(cases) + 1, spec.vocab_size, generator=torch.Generator().manual_seed(0))
    logits[:-1] *= torch.tensor([spread for _, spread in cases])[:, None]
    logits[::3, 1::2], logits[-1, -1] = -torch.inf, torch.nan
    logits = logits.to(device, getattr(torch, spec.dtype))
    slots = torch.arange(len(logits), device=device).flip(0)

    results = []
    for kernels in ({spec.dtype: launch}, {}):
        sampler = Sampler(open_device(device), len(cases), spec.vocab_size, kernels)
        for slot, (params, _) in enumerate(reversed(cases), 1):
            sampler.assign(slot, params, noise_key(slot, np.arange(3)))
        best = logits.new_zeros(len(logits))
        steps = [sampler.choose(logits, slots, slots + at, Mode.FILTERED, best) for at in _POSITIONS]
        # The token of the row with NaN means nothing.
        results.append([torch.stack(steps)[:, :-1], best])
    for name, got, wanted in zip(("the token", "the greatest logit"), *results, strict=True):
        if difference := form_difference(got, wanted) or value_difference(got, wanted, 0):
            raise Wrong(f"{name} {difference}")
