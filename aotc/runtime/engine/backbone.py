"""Runs a decoder's program with the chosen attention backend at its cuts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from aotc.ir import codec
from aotc.ir.specs.mixers import CONVOLUTION_KIND, SCAN_KIND, StateSpec
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.attention.cpu_backend import CpuAttention
from aotc.layers.attention.spec import ATTENTION_KIND, CPU_ATTENTION, KERNEL_PAGE, AttentionSpec
from aotc.layers.attention.torch_backend import TorchAttention
from aotc.layers.attention.triton_backend import KernelAttention
from aotc.layers.attention.user_backend import UserAttention, bind_user_attention, find_attention
from aotc.layers.layout import Attend, Layout, Span
from aotc.layers.memory import KVStore, pages_for
from aotc.layers.recurrent import Mixing
from aotc.ops.library import ATTENTION
from aotc.ops.mixers import CONVOLUTION, SCAN
from aotc.runtime.device import open_device
from aotc.runtime.engine.image_embeddings import Overlay, Overlays
from aotc.runtime.engine.preload import preloading

if TYPE_CHECKING:
    from aotc.runtime.rank import Rank

_TORCH_PAGE = 16


class _Cuts:
    """What the executor calls. It is apart from `Backbone` so that the two form no reference cycle."""

    attend: Attend | None = None
    mixing: Mixing | None = None

    def attention(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None, site: int
    ) -> torch.Tensor:
        assert self.attend is not None
        return self.attend(q, k, v, sinks, site)

    def convolve(self, *args: Any) -> torch.Tensor:
        assert self.mixing is not None
        return self.mixing.convolve(*args)

    def scan(self, *args: Any) -> torch.Tensor:
        assert self.mixing is not None
        return self.mixing.scan(*args)


class Backbone:
    """One forward pass at a time, from token ids to logits.

    Only a hybrid model has `states`, and only one that takes images has `overlays`.
    """

    def __init__(self, rank: "Rank", attention: str | UserAttention) -> None:
        program = rank.program("backbone")
        backend = find_attention(attention)
        spec = program.spec_as(BackboneSpec)
        self.sites: Sequence[AttentionSpec] = tuple(
            codec.read_spec(layer, AttentionSpec) for layer in spec.layers if layer.kind == ATTENTION_KIND
        )
        self.vocab_size: int = spec.vocab_size
        self.device = open_device(rank.device)
        self.has_user_attention = callable(backend)
        self.kernels: KernelAttention | None = None
        self.bind: Callable[[Layout], Attend]
        if callable(backend):
            self.bind = partial(bind_user_attention, backend, self.sites)
        elif backend == "paged" and CPU_ATTENTION in program.kernels:
            self.bind = CpuAttention(self.sites, rank.library(program.kernels[CPU_ATTENTION].file))
        elif backend == "paged" and program.kernels:
            files = {name: kernel.file for name, kernel in program.kernels.items()}
            self.bind = self.kernels = KernelAttention(self.sites, files, rank.artifact)
        else:
            self.bind = partial(TorchAttention, self.sites)
        self.page_size = _TORCH_PAGE if self.kernels is None else KERNEL_PAGE
        states = {
            (kind, number): codec.read_spec(layer, StateSpec)
            for kind in (CONVOLUTION_KIND, SCAN_KIND)
            for number, layer in enumerate(each for each in spec.layers if each.kind == kind)
        }
        self.states = states if spec.is_hybrid else None
        self.overlays = None
        if spec.rope_axes:
            self.overlays = Overlays(spec, rank.manifest.recipe.dtype, self.device)
        cuts = self._cuts = _Cuts()
        ops: dict[str, Any] = {ATTENTION: cuts.attention, CONVOLUTION: cuts.convolve, SCAN: cuts.scan}
        with preloading(self.device.torch, getattr(torch, rank.manifest.recipe.dtype)):
            self.executor = rank.executor("backbone", ops)
        self.huge_pages = rank.huge_pages(self.executor)

    def run(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        logits_at: torch.Tensor,
        attend: Attend,
        mixing: Mixing | None,
        overlay: Overlay | None,
    ) -> torch.Tensor:
        """The logits of the rows `logits_at`. Nothing is checked."""
        self._cuts.attend, self._cuts.mixing = attend, mixing
        try:
            return self.executor.run(token_ids, positions, logits_at, *overlay or ())
        finally:
            self._cuts.attend = self._cuts.mixing = None

    def lay_out_whole(self, positions: torch.Tensor, lengths: Sequence[int]) -> Layout:
        """The layout of whole sequences, in a store of their own that no running generation shares."""
        counts = [pages_for(length, self.page_size) for length in lengths]
        store = KVStore(
            self.sites,
            self.device,
            pages=sum(counts),
            page_size=self.page_size,
            seats=len(lengths),
            max_length=max(lengths),
            scratch=True,
        )
        spans = []
        row, page = 0, 1
        for seat, (length, count) in enumerate(zip(lengths, counts, strict=True), 1):
            spans.append(Span(row, length, 0, seat, np.arange(page, page + count)))
            store.assign(seat, spans[-1].pages)
            row, page = row + length, page + count
        return Layout(positions, spans, store)
