"""Runs any recurrent layer's cuts with the bundle's compiled Triton kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from aotc.ir import codec
from aotc.ir.specs.kernels import kernel_key
from aotc.layers.interface import RunCut
from aotc.layers.kernels import Launch, TritonKernel
from aotc.layers.layout import Layout, Tile, prefill_tiles
from aotc.layers.memory import SPARE, LayerStore
from aotc.ops.dispatch import find_dtype

# What the compiled kernels and this file agree on. `compiler/backend/gpu/kernels/recurrent.py` describes it.
CONVENTION = 1
ROLES = ("prefill", "decode")
ROWS = "rows"
# The shape and dtype of each of an operator's arguments that is not `None`. `ROWS` is the number of tokens.
Operands: TypeAlias = tuple[tuple[tuple[int | str, ...], str] | None, ...]


@dataclass(frozen=True)
class RecurrentKernels:
    """Names the module that has a layer's `decode` and `prefill` kernels.

    Their check draws the arguments that `ranges` names from between its bounds, and the others from a normal
    distribution.
    """

    module: str
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class RecurrentSite:
    """What a kernel is compiled for: a cut of the class `layer`, with a state of this shape and dtype."""

    layer: str
    module: str
    operands: Operands
    shape: tuple[int, ...]
    dtype: str

    def kernel(self, role: str) -> TritonKernel:
        """One of `ROLES`."""
        return TritonKernel(
            name=kernel_key(role, codec.store_spec("recurrent", self)),
            label=f"{self.layer.partition(':')[2]} {role} kernel",
            convention=CONVENTION,
            launcher=f"aotc.compiler.backend.gpu.kernels.recurrent:{role}",
            check=f"aotc.checker.recurrent:check_{role}",
            spec=self,
        )


class TritonRecurrence:
    """Makes each step's cut from the kernels that `find` gives by name. They update the states in place."""

    def __init__(self, sites: Sequence[RecurrentSite], find: Callable[[str], Launch]) -> None:
        self._sites = sites
        self._find = find
        self._opened: dict[tuple[str, int], Launch] = {}

    def __call__(self, layout: Layout) -> RunCut:
        store, slots, count = layout.store, layout.decode_slots, layout.decodes
        assert store is not None
        prompts = layout.spans[count:]
        if slots is not None and not prompts:
            return self.decode(store, slots, layout.positions)
        # Where no states are kept, every sequence is whole, and leaves its state in a spare one.
        keeps = store.states[0] is not None
        whole = [Tile(span.row, span.length, span.cached, span.slot if keeps else SPARE) for span in prompts]
        spans = store.device.upload(np.array(whole, dtype=np.int32))
        tiles = store.device.upload(np.array(prefill_tiles(prompts), dtype=np.int32))

        def run(*args: Any) -> Tensor:
            *inputs, number = args
            out = self._run("prefill", number, inputs, store, spans, tiles)
            if slots is not None and count:
                operands = self._sites[number].operands
                first = [
                    tensor[:count] if operand and ROWS in operand[0] else tensor
                    for tensor, operand in zip(inputs, operands, strict=True)
                ]
                out[:count] = self._run("decode", number, first, store, slots)
            return out

        return run

    def decode(self, store: LayerStore, slots: Tensor, positions: Tensor) -> RunCut:
        """The cut for one new token in each of `slots`. It never waits, so it can be captured."""
        return lambda *args: self._run("decode", args[-1], args[:-1], store, slots)

    def prefill(self, store: LayerStore, tiles: Tensor) -> RunCut:
        """The cut for the rows in a few `tiles`. It never waits either."""
        spans = _join(tiles)
        return lambda *args: self._run("prefill", args[-1], args[:-1], store, spans, tiles)

    def _run(
        self, role: str, number: int, inputs: Sequence[Tensor | None], store: LayerStore, *sequences: Tensor
    ) -> Tensor:
        site, states = self._sites[number], store.states[number]
        launch = self._opened.get((role, number))
        if launch is None:
            launch = self._opened[role, number] = self._find(site.kernel(role).name)
        if states is None:
            states = torch.empty(1, *site.shape, dtype=find_dtype(site.dtype), device=store.device.torch)
        return launch([*[each.contiguous() for each in inputs if each is not None], states, *sequences])[0]


def _join(tiles: Tensor) -> Tensor:
    """A span for each tile: its whole sequence's if it is the first of its slot, or else an empty one."""
    row, length, cached, slot = tiles.unbind(1)
    is_sibling = (slot[:, None] == slot) & (length > 0)
    is_first = (length > 0) & ~(is_sibling & (row < row[:, None])).any(1)
    total = torch.where(is_sibling & is_first[:, None], length, 0).sum(1, dtype=tiles.dtype)
    return torch.stack([row, total, cached, slot], 1)
