"""Runs a kernel of latent attention beside torch's operators, each on its own copy of a store."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from aotc.checker.paged import PagedStep, filled_store, scattered_spans
from aotc.compiler.check.compare import TOLERANCES, form_difference, value_difference
from aotc.compiler.check.trials import Wrong
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch
from aotc.layers.latent.cpu_backend import CpuLatent
from aotc.layers.latent.layer import LatentAttention
from aotc.layers.latent.spec import LatentSpec
from aotc.layers.latent.torch_backend import TorchLatent
from aotc.layers.latent.triton_backend import MOST_SPLITS, TritonLatent
from aotc.layers.layout import Layout, prefill_tiles, row_indices
from aotc.layers.memory import LayerStore

# For each sequence of a step: the tokens that it has in the store, and the new ones.
_PROMPTS = ([(0, 1)], [(0, 3), (61, 19), (130, 7)], [(0, 131), (67, 65)])
_DECODES = [(0, 1), (1, 1), (63, 1), (64, 1), (391, 1)]
_LONG_DECODE = [(MOST_SPLITS * 20, 1)]  # it fills more parts than are combined at a time
# The CPU's library serves every site, so it is tried on usual ones and on ones with odd sizes.
_LIBRARY_SITES = (
    LatentSpec(4, 4, 48, 32, "float32", 0.14, rank=64, shared_dim=16),
    LatentSpec(3, 3, 17, 11, "float32", 0.2, rank=21, shared_dim=6),
    LatentSpec(4, 4, 48, 32, "bfloat16", 0.14, rank=64, shared_dim=16),
    LatentSpec(3, 3, 17, 11, "float16", 0.2, rank=21, shared_dim=6),
)


def check_library(library: ctypes.CDLL) -> None:
    """Raises `Wrong` if the CPU's kernel differs from torch's operators, for a weight of any dtype."""
    for site in _LIBRARY_SITES:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            compare(site, CpuLatent([site], library), [*_DECODES, (62, 4)], torch.device("cpu"), dtype)


def check_prefill(site: LatentSpec, launch: Launch, device: torch.device) -> None:
    """Raises `Wrong` if the absorbed prefill kernel of `site` differs from torch's operators."""

    def bind(layout: Layout) -> RunCut:
        tiles = _store(layout).device.upload(np.array(prefill_tiles(layout.spans), dtype=np.int32))
        return _with_only(site, launch).prefill(_store(layout), tiles)

    for step in _PROMPTS:
        compare(site, bind, step, device)


def check_expanded_prefill(site: LatentSpec, launch: Launch, device: torch.device) -> None:
    """The same for the kernel that reads expanded keys and values."""
    backend = _with_only(site, launch)
    for step in _PROMPTS:
        compare(site, lambda layout: backend.expanded_prefill(_store(layout), layout.spans), step, device)


def check_decode(site: LatentSpec, launch: Launch, device: torch.device) -> None:
    """The same for the kernel that decodes a large batch."""
    compare(site, partial(_bind_decode, _with_only(site, launch), 1), _DECODES, device)


def check_split_decode(site: LatentSpec, launch: Launch, device: torch.device) -> None:
    """The same for the kernel that decodes a small batch."""
    for splits, step in ((3, _DECODES), (MOST_SPLITS, _LONG_DECODE)):
        compare(site, partial(_bind_decode, _with_only(site, launch), splits), step, device)


def _with_only(site: LatentSpec, launch: Launch) -> TritonLatent:
    return TritonLatent([site], lambda name: launch)


def _store(layout: Layout) -> LayerStore:
    assert layout.store is not None
    return layout.store


def _bind_decode(backend: TritonLatent, splits: int, layout: Layout) -> RunCut:
    slots = _store(layout).device.upload(np.array([span.slot for span in layout.spans]))
    return backend.decode(_store(layout), slots, layout.positions, splits)


def compare(
    site: LatentSpec,
    bind: Callable[[Layout], RunCut],
    step: PagedStep,
    device: torch.device,
    weight_dtype: torch.dtype | None = None,
) -> None:
    """Raises `Wrong` if the cut that `bind` makes differs from torch's operators in this step."""
    generator, dtype = torch.Generator(device).manual_seed(len(step)), getattr(torch, site.dtype)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    spans = scattered_spans(step)
    rows = sum(span.length for span in spans)
    # Scores of about 1, so that no single key decides the result.
    q = random(rows, site.heads, site.head_dim) / (site.scale * site.head_dim**0.5)
    weight = random(site.heads * (site.own_dim + site.value_dim), site.rank) / site.rank**0.5
    latents, earlier = random(rows, site.latent_dim), random(sum(s.cached for s in spans), site.latent_dim)

    results = []
    backends: list[Callable[[Layout], RunCut]] = [bind, partial(TorchLatent, [site])]
    for backend in backends:
        store = filled_store(LatentAttention().footprint(site), spans, [earlier])
        cut = backend(Layout(store.device.upload(row_indices(spans)), spans, store))
        results.append([cut(q, latents, weight.to(weight_dtype or dtype), 0), *store.layers[0]])
    (got, stored), (wanted, twin) = results
    # A long context has a small result, so each row is judged by its own size. The two may round at different
    # places: the keys and values, or the absorbed queries and their results.
    sizes = wanted.float().abs().mean((1, 2), keepdim=True)
    differences = {
        "its result": form_difference(got, wanted)
        or value_difference(got / sizes, wanted / sizes, 2 * TOLERANCES[dtype]),
        "the store": value_difference(stored, twin, 0),
    }
    for name, difference in differences.items():
        if difference:
            raise Wrong(f"for {rows} tokens of {len(step)} sequences, {name} {difference}")
