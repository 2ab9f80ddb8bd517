"""Keeps the CUDA graphs of decode steps: one for each padded batch size and way of sampling."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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

# A whole decode step, given slots, positions, the rows' numbers and a mode.
Decode: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Mode], None]


@dataclass
class _DecodeGraph:
    """A captured step and the tensors that it reads.

    `inputs` has three lines: slots, positions, and 1 for each row that is not padding. `held` is what the
    host knows to be in it.
    """

    replay: Callable[[], None]
    inputs: torch.Tensor
    rows: torch.Tensor
    held: np.ndarray | None = None


def graph_sizes(listed: Sequence[int], max_sequences: int) -> list[int]:
    """The listed batch sizes, then buckets up to `max_sequences`."""
    sizes = sorted({size for size in listed if size <= max_sequences})
    largest = max(sizes, default=0)
    return sorted({*sizes, *(size for size in _BUCKETS if largest < size < max_sequences), max_sequences})


class Graphs:
    """Captures `decode` on first use and replays it. A graph moves its own positions on by one."""

    def __init__(self, decode: Decode, device: Device, sizes: Sequence[int], stats: "Stats") -> None:
        self._decode = decode
        self._device = device
        self._sizes = sizes
        self._stats = stats
        self._graphs: dict[tuple[int, Mode], _DecodeGraph] = {}

    def capture_all(self) -> None:
        """Captures every graph now, the largest of each mode first so that the rest fit in its memory."""
        for mode in Mode:
            for size in reversed(self._sizes):
                self._graph(size, mode)

    def replay(self, spans: Sequence[Span], mode: Mode) -> bool:
        """Runs one decode step, unless it would need a graph past the cap."""
        count = len(spans)
        graph = self._graph(self._sizes[bisect_left(self._sizes, count)], mode)
        if graph is None:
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
        graph.replay()
        wanted[1] += wanted[2]
        graph.held = wanted
        self._stats.count("graph_replays")
        return True

    def _graph(self, size: int, mode: Mode) -> _DecodeGraph | None:
        if (size, mode) not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._graphs[size, mode] = self._capture(size, mode)
            self._stats.count("graph_captures")
        return self._graphs.get((size, mode))

    def _capture(self, size: int, mode: Mode) -> _DecodeGraph:
        # Zeros make every row padding, so the run before the capture touches no live sequence.
        # An even width starts each line on the 16-byte boundary that compiled code expects.
        inputs = torch.zeros(3, size + size % 2, dtype=torch.int64, device=self._device.torch)
        slots, positions, live = inputs[:, :size]
        rows = torch.arange(size, device=self._device.torch)
        decode = self._decode

        def step() -> None:
            decode(slots, positions, rows, mode)
            positions.add_(live)

        return _DecodeGraph(self._device.capture(step), inputs, rows)
