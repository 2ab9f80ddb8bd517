from dataclasses import replace

import numpy as np
import pytest
import torch

from aotc.bundle.site import KERNEL_PAGE, Site, kernel_name
from aotc.runtime.decoder import kernel_attention
from aotc.runtime.decoder.device import open_device
from aotc.runtime.decoder.kv_store import KVStore
from aotc.runtime.decoder.layout import Layout, Span, row_indices
from tests.support.interpreted_kernels import interpreted_kernels
from tests.support.toy_decoder import plain_attention

pytest.importorskip("triton")

BASE = Site(heads=2, kv_heads=1, head_dim=16, value_dim=16, dtype="float32", scale=0.25)
SITES = {
    "grouped": replace(BASE, heads=4, kv_heads=2),
    "half": replace(BASE, dtype="float16", head_dim=80, value_dim=96, scale=0.11),
    "wide": replace(BASE, heads=1, head_dim=256, value_dim=256, scale=0.06),
    "window": replace(BASE, window=70, head_dim=6, value_dim=10),
    "window of one": replace(BASE, heads=1, window=1),
    "chunk": replace(BASE, chunk=48),
    "softcap and sinks": replace(BASE, softcap=1.5, sinks=True, window=20),
    "large group": replace(BASE, heads=18, sinks=True),
}
TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}

# Each step is how many decodes it has, then the sequence and the number of tokens of each span.
STEPS = [
    (0, [(0, 3), (1, 60)]),
    (1, [(0, 1), (1, 67), (2, 1)]),
    (3, [(0, 1), (1, 1), (2, 1)]),
    (1, [(1, 1), (2, 2)]),
    (1, [(1, 1)]),
]
PAGES = [np.array([4]), np.array([5, 1, 3]), np.array([2])]


def check_steps(site, kernels, device, steps, pages):
    """Runs `steps` through the runtime's own use of the kernels, on a store full of NaN."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(*shape, generator=generator).to(device, getattr(torch, site.dtype))

    longest = max(map(len, pages)) * KERNEL_PAGE
    sizes = [(site.heads, site.head_dim), (site.kv_heads, site.head_dim), (site.kv_heads, site.value_dim)]
    sequences = [[random(len(own) * KERNEL_PAGE, *size) for size in sizes] for own in pages]
    sinks = random(site.heads) * 3 if site.sinks else None
    expected = [plain_attention(*sequence, sinks, site) for sequence in sequences]
    store = KVStore(
        [site],
        open_device(torch.device(device)),
        pages=sum(map(len, pages)),
        page_size=KERNEL_PAGE,
        seats=len(pages),
        max_length=longest,
    )
    for kept in store.layers[0]:
        kept.fill_(torch.nan)
    for number, own in enumerate(pages):
        store.assign(number + 1, own)
    bind = kernel_attention.KernelAttention([site], {name: name for name in kernels}, kernels.get)

    fed = [0] * len(pages)
    for decodes, parts in steps:
        spans, pieces = [], []
        for number, length in parts:
            spans.append(Span(sum(s.length for s in spans), length, fed[number], number + 1, pages[number]))
            pieces.append([x[fed[number] :][:length] for x in (*sequences[number], expected[number])])
            fed[number] += length
        q, k, v, wanted = map(torch.cat, zip(*pieces, strict=True))
        layout = Layout(store.device.upload(row_indices(spans)), spans, store, decodes)
        tolerance = TOLERANCE[site.dtype]
        torch.testing.assert_close(bind(layout)(q, k, v, sinks, 0), wanted, atol=tolerance, rtol=tolerance)
    assert int(store.layers[0][0].isfinite().all(-1).all(-1).sum()) == sum(fed)


@pytest.mark.parametrize("name", SITES)
def test_interpreted_kernels_equal_plain_attention(name, monkeypatch):
    # Three sequences get a block each, and one alone is split three ways.
    monkeypatch.setattr(kernel_attention, "_BLOCKS_TO_FILL", 3 * SITES[name].kv_heads)
    check_steps(SITES[name], interpreted_kernels([SITES[name]]), "cpu", STEPS, PAGES)


def test_a_context_shorter_than_its_splits_leaves_the_rest_empty():
    check_steps(BASE, interpreted_kernels([BASE]), "cpu", [(1, [(0, 1)])] * 2, [np.array([1])])


def test_a_kernel_is_named_by_every_field_of_its_site():
    assert len({kernel_name("decode", site) for site in SITES.values()}) == len(SITES)
    assert kernel_name("decode", replace(BASE, softcap=50)) == kernel_name(
        "decode", replace(BASE, softcap=50.0)
    )
