"""Keeps the CUDA graphs of decode steps: one for each padded batch size."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch

from aotc.layers.layout import Span
from aotc.runtime.device import Device
from aotc.runtime.sampling.sampler import Mode

if TYPE_CHECKING:
    from aotc.runtime.stats import Stats

MAX_GRAPHS = 128
_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

Replay: TypeAlias = Callable[[], None]
# The logits of a decode step, given slots, positions and the rows' numbers.
Decode: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
# Ends a step, given its logits, the slot and the position of each of their rows, and a mode.
Choose: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Mode], None]


@dataclass
class _DecodeGraph:
    """The captured steps of one size, and the tensors that they read.

    `inputs` has three lines: slots, positions, and 1 for each row that is not padding. `held` is what the
    host knows to be in it.
    """

    inputs: torch.Tensor
    rows: torch.Tensor
    replays: dict[Mode, Replay] = field(default_factory=dict)
    held: np.ndarray | None = None


def capture_modes(
    device: Device,
    forward: Callable[[], torch.Tensor],
    end: Callable[[torch.Tensor, Mode], None],
    modes: Sequence[Mode],
) -> dict[Mode, Replay]:
    """Captures a step for each of `modes`. Several share one graph of `forward`, the slow part.

    Its logits are not kept. Later graphs may reuse their memory, since none runs between the two halves.
    """
    if len(modes) < 2:
        return {mode: device.capture(lambda: end(forward(), modes[0])) for mode in modes}
    logits: list[torch.Tensor] = []

    def keep_logits() -> None:
        logits[:] = [forward()]

    first = device.capture(keep_logits)
    # A capture computes nothing, and each end is run once on these before its own.
    zeros = logits[0].zero_()
    return {mode: partial(_in_turn, first, device.capture(partial(end, zeros, mode))) for mode in modes}


def _in_turn(first: Replay, second: Replay) -> None:
    first()
    second()


def graph_sizes(listed: Sequence[int], max_sequences: int) -> list[int]:
    """The listed batch sizes, then buckets up to `max_sequences`."""
    sizes = sorted({size for size in listed if size <= max_sequences})
    largest = max(sizes, default=0)
    return sorted({*sizes, *(size for size in _BUCKETS if largest < size < max_sequences), max_sequences})


class Graphs:
    """Captures a decode step on first use and replays it. A graph moves its own positions on by one."""

    def __init__(
        self, decode: Decode, choose: Choose, device: Device, sizes: Sequence[int], stats: "Stats"
    ) -> None:
        self._decode, self._choose = decode, choose
        self._device = device
        self._sizes = sizes
        self._stats = stats
        self._graphs: dict[int, _DecodeGraph] = {}
        self._captures = 0

    def capture_all(self) -> None:
        """Captures every graph now, the largest first so that the rest fit in its memory."""
        for size in reversed(self._sizes):
            self._graph(size, list(Mode))

    def replay(self, spans: Sequence[Span], mode: Mode) -> bool:
        """Runs one decode step, unless it would need a graph past the cap."""
        count = len(spans)
        graph = self._graph(self._sizes[bisect_left(self._sizes, count)], (mode,))
        if mode not in graph.replays:
            self._stats.count("steps_past_graph_cap")
            return False
        wanted = np.zeros(graph.inputs.shape, dtype=np.int64)
        wanted[0, :count] = [span.slot for span in spans]
        wanted[1, :count] = [span.cached for span in spans]
        wanted[2, :count] = 1
        # Unknown until the replay is launched, in case Ctrl-C comes between.
        held, graph.held = graph.held, None
        if held is None or not np.array_equal(held, wanted):
            self._device.write(graph.inputs, wanted)
            self._stats.count("graph_uploads")
        graph.replays[mode]()
        wanted[1] += wanted[2]
        graph.held = wanted
        self._stats.count("graph_replays")
        return True

    def _graph(self, size: int, modes: Sequence[Mode]) -> _DecodeGraph:
        if size not in self._graphs:
            # An even width starts each line on the 16-byte boundary that compiled code expects.
            inputs = torch.empty(3, size + size % 2, dtype=torch.int64, device=self._device.torch)
            self._graphs[size] = _DecodeGraph(inputs, torch.arange(size, device=self._device.torch))
        graph = self._graphs[size]
        missing = [mode for mode in modes if mode not in graph.replays]
        if missing and self._captures < MAX_GRAPHS:
            self._capture(graph, missing)
            self._captures += 1
            self._stats.count("graph_captures")
        return graph

    def _capture(self, graph: _DecodeGraph, modes: Sequence[Mode]) -> None:
        # Zeros make every row padding, so the run before the capture touches no live sequence.
        graph.held = None
        slots, positions, live = graph.inputs.zero_()[:, : len(graph.rows)]
        choose = self._choose

        def end(logits: torch.Tensor, mode: Mode) -> None:
            choose(logits, slots, positions, mode)
            positions.add_(live)

        forward = partial(self._decode, slots, positions, graph.rows)
        graph.replays |= capture_modes(self._device, forward, end, modes)
