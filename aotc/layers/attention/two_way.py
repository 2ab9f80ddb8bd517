"""Attention in both directions within runs of a prompt's tokens, on top of any backend with a KV store."""

from collections.abc import Callable, Sequence

import torch

from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.torch_backend import Queries, attend_block, two_way_blocks
from aotc.layers.interface import RunCut
from aotc.layers.layout import Layout


def bind_two_way(bind: Callable[[Layout], RunCut], sites: Sequence[AttentionSpec], layout: Layout) -> RunCut:
    """The causal cut that `bind` makes, after which torch's operators do the rows of two-way runs again.

    By then the step's keys and values are in the store. A step with no such run gets the causal cut itself.
    """
    causal, store = bind(layout), layout.store
    if not layout.two_way:
        return causal
    assert store is not None
    blocks: dict[AttentionSpec, list[Queries]] = {}
    for site, number in {site: number for number, site in enumerate(sites)}.items():
        blocks[site] = [
            block
            for span, run in layout.two_way
            if site.window or not run.windowed_only
            for block in two_way_blocks(layout.span_for(number, span), run, site, store)
        ]

    def attend(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
    ) -> torch.Tensor:
        out, site = causal(q, k, v, sinks, number), sites[number]
        keys, values = store.layers[number]
        for block in blocks[site]:
            out[block.rows] = attend_block(q[block.rows], keys, values, sinks, site, block)
        return out

    return attend
