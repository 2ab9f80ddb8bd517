"""Runs an attention kernel beside torch's operators, each on its own copy of a KV store."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from aotc.compiler.check.compare import TOLERANCES, form_difference, value_difference
from aotc.compiler.check.trials import Wrong
from aotc.layers.attention.cpu_backend import CpuAttention
from aotc.layers.attention.spec import KERNEL_PAGE, AttentionSpec, kernel_name
from aotc.layers.attention.torch_backend import TorchAttention
from aotc.layers.attention.triton_backend import KernelAttention
from aotc.layers.layout import Attend, Layout, Span, row_indices
from aotc.layers.memory import KVStore, pages_for
from aotc.runtime.device import open_device
from aotc.runtime.execute.artifacts import ArtifactCall

# For each sequence of a step: the tokens that it has in the store, and the new ones.
_PROMPTS = ([(0, 1)], [(0, 3), (61, 19), (130, 7)])
_LONG_PROMPTS = ([(0, 131), (67, 65)],)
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
        for step in _PROMPTS:
            _compare(site, CpuAttention([site], library), step, False, torch.device("cpu"))


def check_gpu_kernel(kernel: str, site: AttentionSpec, code: ArtifactCall, device: torch.device) -> None:
    """Raises `Wrong` if `code`, which is this kernel compiled for `site`, differs from torch's operators."""
    many = [(1 + 7 * number % 150, 1) for number in range(_MANY_BLOCKS // site.kv_heads + 1)]
    steps = {
        "prefill": _PROMPTS + _LONG_PROMPTS,
        "split_decode": [step for step in _FEW_DECODES if len(step) * site.kv_heads <= _FEW_BLOCKS],
        "decode": (many, [*reversed(many), (391, 1)]),
    }
    # It is given only this kernel, so a step for which it picks another is an error.
    bind = KernelAttention([site], {kernel_name(kernel, site): kernel}, lambda file: code)
    for step in steps[kernel]:
        _compare(site, bind, step, kernel != "prefill", device)


def _compare(
    site: AttentionSpec,
    bind: Callable[[Layout], Attend],
    step: Sequence[tuple[int, int]],
    is_decode: bool,
    device: torch.device,
) -> None:
    generator, dtype = torch.Generator(device).manual_seed(len(step)), getattr(torch, site.dtype)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    counts = [pages_for(cached + new, KERNEL_PAGE) for cached, new in step]
    pages = np.split(np.random.default_rng(0).permutation(sum(counts)) + 1, np.cumsum(counts)[:-1])
    spans: list[Span] = []
    for seat, ((cached, new), own) in enumerate(zip(step, pages, strict=True), 1):
        spans.append(Span(sum(span.length for span in spans), new, cached, seat, np.sort(own)))
    rows = sum(span.length for span in spans)
    # Scores of about 1, so that no single key decides the result.
    q = random(rows, site.heads, site.head_dim) / (site.scale * site.head_dim**0.5)
    k, v = random(rows, site.kv_heads, site.head_dim), random(rows, site.kv_heads, site.value_dim)
    sinks = random(site.heads) if site.sinks else None

    new_store = partial(KVStore, [site], open_device(device), page_size=KERNEL_PAGE, seats=len(step))
    stores = [new_store(pages=sum(counts), max_length=max(counts) * KERNEL_PAGE) for _ in range(2)]
    filled = np.concatenate([stores[0].slots(span.pages, np.arange(span.cached)) for span in spans])
    for kept, twin in zip(stores[0].layers[0], stores[1].layers[0], strict=True):
        kept.fill_(torch.nan)[torch.from_numpy(filled)] = random(len(filled), *kept.shape[1:])
        twin.copy_(kept)

    results = []
    backends: list[Callable[[Layout], Attend]] = [bind, partial(TorchAttention, [site])]
    for store, backend in zip(stores, backends, strict=True):
        for span in spans:
            store.assign(span.seat, span.pages)
        layout = Layout(store.device.upload(row_indices(spans)), spans, store, len(spans) if is_decode else 0)
        results.append([backend(layout)(q, k, v, sinks, 0), *store.layers[0]])
    # Attention rounds its weights as well as its result.
    parts = {"its result": 2 * TOLERANCES[dtype], "the key store": 0, "the value store": 0}
    for (name, tolerance), got, wanted in zip(parts.items(), *results, strict=True):
        if difference := form_difference(got, wanted) or value_difference(got, wanted, tolerance):
            raise Wrong(f"for {rows} tokens of {len(step)} sequences, {name} {difference}")
