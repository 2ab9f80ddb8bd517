"""Judges the attention kernels, interpreted or compiled, against plain attention over several steps."""

import numpy as np
import torch

from aotc.layers.attention.layer import Attention
from aotc.layers.attention.triton_backend import PAGE_SIZE, TritonAttention
from aotc.layers.layout import Layout, Span, row_indices
from aotc.layers.memory import Memory
from aotc.runtime.device import open_device
from tests.support.toy_decoder import plain_attention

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


def check_steps(site, kernels, device, steps=STEPS, pages=PAGES):
    """`check_backend` for the runtime's own use of Triton kernels."""
    bind = TritonAttention([site], kernels.__getitem__)
    check_backend(site, bind, device, steps, pages)


def check_backend(site, bind, device, steps=STEPS, pages=PAGES):
    """Runs `steps` on a store full of NaN."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(*shape, generator=generator).to(device, getattr(torch, site.dtype))

    longest = max(map(len, pages)) * PAGE_SIZE
    sizes = [(site.heads, site.head_dim), (site.kv_heads, site.head_dim), (site.kv_heads, site.value_dim)]
    sequences = [[random(len(own) * PAGE_SIZE, *size) for size in sizes] for own in pages]
    sinks = random(site.heads) * 3 if site.sinks else None
    expected = [plain_attention(*sequence, sinks, site) for sequence in sequences]
    memory = Memory(
        {"attention": [Attention().footprint(site)]},
        open_device(torch.device(device)),
        pages=int(max(map(max, pages))),
        page_size=PAGE_SIZE,
        slots=len(pages),
        max_length=longest,
    )
    store = memory.stores["attention"]
    for kept in store.layers[0]:
        kept.fill_(torch.nan)
    for number, own in enumerate(pages):
        memory.assign(number + 1, own)

    cached = [0] * len(pages)
    for decodes, parts in steps:
        spans, pieces = [], []
        for number, length in parts:
            spans.append(
                Span(sum(s.length for s in spans), length, cached[number], number + 1, pages[number])
            )
            pieces.append([x[cached[number] :][:length] for x in (*sequences[number], expected[number])])
            cached[number] += length
        q, k, v, wanted = map(torch.cat, zip(*pieces, strict=True))
        slots = store.device.upload(np.array([span.slot for span in spans]))[:decodes]
        layout = Layout(store.device.upload(row_indices(spans)), spans, store, slots)
        tolerance = TOLERANCE[site.dtype]
        torch.testing.assert_close(bind(layout)(q, k, v, sinks, 0), wanted, atol=tolerance, rtol=tolerance)
    assert int(store.layers[0][0][:, :, -1].isfinite().all(-1).sum()) == sum(cached)


def from_the_store(q, k, v, site, number, layout):
    """A user's attention backend, which keeps its keys and values in aotc's store."""
    keys, values = layout.store.layers[number]
    out = []
    for span in layout.spans:
        rows, slots = slice(span.row, span.row + span.length), layout.slots(span)
        keys[slots[span.cached :]], values[slots[span.cached :]] = k[rows], v[rows]
        queries = torch.cat([q.new_zeros(span.cached, *q.shape[1:]), q[rows]])
        out.append(plain_attention(queries, keys[slots], values[slots], None, site)[span.cached :])
    return torch.cat(out)
