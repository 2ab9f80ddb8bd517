"""Attention over the KV store with the bundle's compiled Triton kernels."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from aotc.layers.attention.spec import KERNEL_SPLITS, KERNEL_TILE, AttentionSpec, kernel_name
from aotc.layers.layout import Attend, Layout, Span
from aotc.layers.memory import KVStore

_BLOCKS_TO_FILL = 384  # about as many as a large GPU runs at once

Kernel = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def prefill_tiles(spans: Sequence[Span]) -> list[tuple[int, int, int, int]]:
    """The prefill kernel's work: a first row, a number of rows, the first's index in its sequence, a seat."""
    tiles = [
        (span.row + start, min(KERNEL_TILE, span.length - start), span.cached + start, span.seat)
        for span in spans
        for start in range(0, span.length, KERNEL_TILE)
    ]
    # Those with the most context start first, so that none is left running alone at the end.
    return sorted(tiles, key=lambda tile: -tile[2])


class KernelAttention:
    """Makes each step's attention cut from the kernels in `files`, which `artifact` opens."""

    def __init__(
        self, sites: Sequence[AttentionSpec], files: Mapping[str, str], artifact: Callable[[str], Kernel]
    ) -> None:
        self._sites = sites
        self._files = files
        self._artifact = artifact
        self._opened: dict[tuple[str, int], Kernel] = {}

    def __call__(self, layout: Layout) -> Attend:
        store, count = layout.store, layout.decodes
        assert store is not None
        upload = store.device.upload
        tiles = np.array(prefill_tiles(layout.spans[count:]), dtype=np.int32)
        if not count:
            return self.prefill(store, upload(tiles))
        seats = upload(np.array([span.seat for span in layout.spans[:count]]))
        decode = self.decode(store, seats, layout.positions[:count])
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

    def decode(self, store: KVStore, seats: torch.Tensor, positions: torch.Tensor) -> Attend:
        """The cut for one new token in each of `seats`. It never waits, so it can be captured."""
        count = len(seats)
        scratch: dict[AttentionSpec, list[torch.Tensor]] = {}
        for site in set(self._sites):
            splits = min(_BLOCKS_TO_FILL // (count * site.kv_heads), KERNEL_SPLITS)
            shapes = [(count, site.heads, splits, site.value_dim), (count, site.heads, splits)]
            if splits > 1:
                scratch[site] = [
                    torch.empty(shape, dtype=torch.float32, device=seats.device) for shape in shapes
                ]

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            parts = scratch.get(self._sites[number], [])
            inputs = [q, k, v, *store.layers[number], store.table, seats, positions, *parts]
            return self._run("split_decode" if parts else "decode", number, inputs, sinks)

        return attend

    def prefill(self, store: KVStore, tiles: torch.Tensor) -> Attend:
        """The cut for the rows in `tiles`. It leaves the other rows of its result unwritten."""

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, number: int
        ) -> torch.Tensor:
            return self._run("prefill", number, [q, k, v, *store.layers[number], store.table, tiles], sinks)

        return attend

    def _run(
        self, name: str, number: int, inputs: list[torch.Tensor], sinks: torch.Tensor | None
    ) -> torch.Tensor:
        kernel = self._opened.get((name, number))
        if kernel is None:
            file = self._files[kernel_name(name, self._sites[number])]
            kernel = self._opened[name, number] = self._artifact(file)
        if sinks is not None:
            inputs.append(sinks.to(inputs[0].dtype))
        return kernel(inputs)[0]
