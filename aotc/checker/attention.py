"""Runs an attention kernel beside torch's operators, each on its own copy of a KV store."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from aotc.checker.paged import PagedStep, filled_store, scattered_spans
from aotc.compiler.check.compare import TOLERANCES, form_difference, value_difference
from aotc.compiler.check.trials import Wrong
from aotc.layers.attention.cpu_backend import CpuAttention
from aotc.layers.attention.layer import Attention
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.torch_backend import TorchAttention
from aotc.layers.attention.triton_backend import TritonAttention, kernel
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch
from aotc.layers.layout import Layout, row_indices

# For each sequence of a step: the tokens that it has in the store, and the new ones.
_PROMPTS = ([(0, 1)], [(0, 3), (61, 19), (130, 7)])
_LONG_PROMPTS = ([(0, 131), (67, 65)], [(0, 131), (67, 65), (700, 70), (127, 1)])
_FEW_DECODES = ([(1, 1)], [(391, 1)], [(63, 1), (64, 1), (130, 1)])
# The CPU's library serves every site, so it is tried on a usual one and on one with every option.
_LIBRARY_SITES = (
    AttentionSpec(4, 2, 64, 64, "float32", 0.125),
    AttentionSpec(3, 1, 20, 12, "float32", 0.2, window=70, chunk=96, softcap=5.0, sinks=True),
)
# Sequences times KV heads: the runtime splits a context for the first, and does not for the second.
_FEW_BLOCKS, _MANY_BLOCKS = 128, 200


def check_library(library: ctypes.CDLL) -> None:
    """Raises `Wrong` if the CPU's attention kernel differs from torch's operators."""
    for site in _LIBRARY_SITES:
        for step in _PROMPTS + _LONG_PROMPTS:
            _compare(site, CpuAttention([site], library), step, False, torch.device("cpu"))


def check_prefill(site: AttentionSpec, launch: Launch, device: torch.device) -> None:
    """Raises `Wrong` if the prefill kernel of `site` differs from torch's operators."""
    for step in _PROMPTS + _LONG_PROMPTS:
        _compare(site, _with_only("prefill", site, launch), step, False, device)


def check_decode(site: AttentionSpec, launch: Launch, device: torch.device) -> None:
    """The same for the kernel that decodes a large batch."""
    many = [(1 + 7 * number % 150, 1) for number in range(_MANY_BLOCKS // site.kv_heads + 1)]
    for step in (many, [*reversed(many), (391, 1)]):
        _compare(site, _with_only("decode", site, launch), step, True, device)


def check_split_decode(site: AttentionSpec, launch: Launch, device: torch.device) -> None:
    """The same for the kernel that decodes a small batch."""
    for step in _FEW_DECODES:
        if len(step) * site.kv_heads <= _FEW_BLOCKS:
            _compare(site, _with_only("split_decode", site, launch), step, True, device)


def _with_only(role: str, site: AttentionSpec, launch: Launch) -> TritonAttention:
    """A backend that has one kernel, so that a step for which it picks another is an error."""
    return TritonAttention([site], {kernel(role, site).name: launch}.__getitem__)


def _compare(
    site: AttentionSpec,
    bind: Callable[[Layout], RunCut],
    step: PagedStep,
    is_decode: bool,
    device: torch.device,
) -> None:
    generator, dtype = torch.Generator(device).manual_seed(len(step)), getattr(torch, site.dtype)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    spans = scattered_spans(step)
    rows = sum(span.length for span in spans)
    # Scores of about 1, so that no single key decides the result.
    q = random(rows, site.heads, site.head_dim) / (site.scale * site.head_dim**0.5)
    k, v = random(rows, site.kv_heads, site.head_dim), random(rows, site.kv_heads, site.value_dim)
    sinks = random(site.heads) if site.sinks else None
    earlier = [random(sum(span.cached for span in spans), *new.shape[1:]) for new in (k, v)]

    results = []
    backends: list[Callable[[Layout], RunCut]] = [bind, partial(TorchAttention, [site])]
    for backend in backends:
        store = filled_store(Attention().footprint(site), spans, earlier)
        slots = store.device.upload(np.array([span.slot for span in spans])) if is_decode else None
        layout = Layout(store.device.upload(row_indices(spans)), spans, store, slots)
        results.append([backend(layout)(q, k, v, sinks, 0), *store.layers[0]])
    # Attention rounds its weights as well as its result.
    parts = {"its result": 2 * TOLERANCES[dtype], "the key store": 0, "the value store": 0}
    for (name, tolerance), got, wanted in zip(parts.items(), *results, strict=True):
        if difference := form_difference(got, wanted) or value_difference(got, wanted, tolerance):
            raise Wrong(f"for {rows} tokens of {len(step)} sequences, {name} {difference}")
