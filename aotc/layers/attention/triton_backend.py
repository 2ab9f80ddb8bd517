"""Attention over the KV store with the bundle's compiled Triton kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from aotc.ir import codec
from aotc.ir.specs.kernels import kernel_key
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch, TritonKernel
from aotc.layers.layout import Layout, prefill_tiles
from aotc.layers.memory import LayerStore

# What the compiled kernels and this file agree on. A change to `MOST_SPLITS` needs a new convention.
CONVENTION = 1
PAGE_SIZE = 64  # tokens in a page of the KV store
MOST_SPLITS = 32  # blocks that may share one sequence's context in a decode step

ROLES = ("prefill", "decode", "split_decode")
_BLOCKS_TO_FILL = 384  # about as many as a large GPU runs at once


def kernel(role: str, site: AttentionSpec) -> TritonKernel:
    """One of `ROLES`, for one site."""
    return TritonKernel(
        name=kernel_key(role, codec.store_spec("attention", site)),
        label=f"{role} kernel",
        convention=CONVENTION,
        page_size=PAGE_SIZE,
        launcher=f"aotc.compiler.backend.gpu.kernels.attention:{role}",
        check=f"aotc.checker.attention:check_{role}",
        spec=site,
    )


def kernels(sites: Sequence[AttentionSpec]) -> list[TritonKernel]:
    """Every kernel that these sites need."""
    return [kernel(role, site) for role in ROLES for site in dict.fromkeys(sites)]


class TritonAttention:
    """Makes each step's attention cut from the kernels that `find` gives by name."""

    def __init__(self, sites: Sequence[AttentionSpec], find: Callable[[str], Launch]) -> None:
        self._sites = sites
        self._find = find
        self._opened: dict[tuple[str, int], Launch] = {}

    def __call__(self, layout: Layout) -> RunCut:
        store, slots, count = layout.store, layout.decode_slots, layout.decodes
        assert store is not None
        upload = store.device.upload
        tiles = np.array(prefill_tiles(layout.spans[count:]), dtype=np.int32)
        if slots is None or not count:
            return self.prefill(store, upload(tiles))
        decode = self.decode(store, slots, layout.positions[:count])
        if count == len(layout.spans):
            return decode
        prefill = self.prefill(store, upload(tiles))

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            out = prefill(q, k, v, sinks, number)
            out[:count] = decode(q[:count], k[:count], v[:count], sinks, number)
            return out

        return attend

    def decode(self, store: LayerStore, slots: torch.Tensor, positions: torch.Tensor) -> RunCut:
        """The cut for one new token in each of `slots`. It never waits, so it can be captured."""
        count = len(slots)
        scratch: dict[AttentionSpec, list[torch.Tensor]] = {}
        for site in set(self._sites):
            splits = min(_BLOCKS_TO_FILL // (count * site.kv_heads), MOST_SPLITS)
            shapes = [(count, site.heads, splits, site.value_dim), (count, site.heads, splits)]
            if splits > 1:
                scratch[site] = [
                    torch.empty(shape, dtype=torch.float32, device=slots.device) for shape in shapes
                ]

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            parts = scratch.get(self._sites[number], [])
            inputs = [q, k, v, *store.layers[number], store.table_of(number), slots, positions, *parts]
            return self._run("split_decode" if parts else "decode", number, inputs, sinks)

        return attend

    def prefill(self, store: LayerStore, tiles: torch.Tensor) -> RunCut:
        """The cut for the rows in `tiles`. It leaves the other rows of its result unwritten."""

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            return self._run(
                "prefill", number, [q, k, v, *store.layers[number], store.table_of(number), tiles], sinks
            )

        return attend

    def _run(
        self, role: str, number: int, inputs: list[torch.Tensor], sinks: torch.Tensor | None
    ) -> torch.Tensor:
        launch = self._opened.get((role, number))
        if launch is None:
            launch = self._opened[role, number] = self._find(kernel(role, self._sites[number]).name)
        if sinks is not None:
            inputs.append(sinks.to(inputs[0].dtype))
        return launch(inputs)[0]
