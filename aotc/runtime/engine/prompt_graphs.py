"""Keeps the CUDA graphs of short prompts, whose kernels take less time to run than to launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch

from aotc.layers.layout import TILE_ROWS, Tile, prefill_tiles, row_indices
from aotc.layers.memory import SPARE
from aotc.runtime.device import Device
from aotc.runtime.engine.batch import Batch
from aotc.runtime.sampling.sampler import Mode

if TYPE_CHECKING:
    from aotc.runtime.stats import Stats

# Both are even, so that each input starts on the 16-byte boundary that compiled code expects.
_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512)
MOST_PROMPTS = 8


class PaddedPrompts(NamedTuple):
    """A step on the device. Padding belongs to the spare slot, and unused tiles have no rows."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    last_rows: torch.Tensor
    tiles: torch.Tensor


Prefill: TypeAlias = Callable[[PaddedPrompts, Mode], None]


@dataclass
class _PromptGraph:
    """The packed inputs of one size and mode, and the captured step once there is one."""

    inputs: torch.Tensor
    replay: Callable[[], None] | None = None


class PromptGraphs:
    """Pads a step of prompts alone to one of a few sizes, and captures a size when it comes a second time.

    So a process's first token waits for no capture. That step is padded too, so it rounds as a replay does.
    """

    def __init__(self, prefill: Prefill, device: Device, stats: "Stats") -> None:
        self._prefill = prefill
        self._device = device
        self._stats = stats
        self._sizes = [rows for rows in _ROWS if rows <= device.step_tokens]
        self._graphs: dict[tuple[int, Mode], _PromptGraph] = {}

    def capture_all(self) -> None:
        """Captures every graph now, the largest of each mode first so that the rest fit in its memory."""
        for mode in Mode:
            for rows in reversed(self._sizes):
                self._captured(rows, mode)

    def run(self, batch: Batch) -> bool:
        """Runs `batch`, unless it has decodes, too many prompts or too many tokens."""
        tokens, mode = sum(span.length for span in batch.spans), batch.mode
        rows = next((size for size in self._sizes if size >= tokens), None)
        if rows is None or batch.decodes or len(batch.spans) > MOST_PROMPTS:
            return False
        if (rows, mode) not in self._graphs:
            self._prefill(_unpack(self._fill(batch, rows, mode).inputs, rows), mode)
        else:
            replay = self._captured(rows, mode)
            self._fill(batch, rows, mode)
            replay()
            self._stats.count("prompt_graph_replays")
        return True

    def _fill(self, batch: Batch, rows: int, mode: Mode) -> _PromptGraph:
        packed = _pack(batch, rows)
        if (rows, mode) in self._graphs:
            self._device.write(self._graphs[rows, mode].inputs, packed)
        else:
            self._graphs[rows, mode] = _PromptGraph(self._device.upload(packed))
        return self._graphs[rows, mode]

    def _captured(self, rows: int, mode: Mode) -> Callable[[], None]:
        graph = self._graphs.get((rows, mode))
        if graph is None or graph.replay is None:
            # A capture runs the step first. It gets only padding, or a prompt's state would advance twice.
            graph = self._fill(Batch(), rows, mode)
            prompts, prefill = _unpack(graph.inputs, rows), self._prefill
            graph.replay = self._device.capture(lambda: prefill(prompts, mode))
            self._stats.count("prompt_graph_captures")
        return graph.replay


def _pack(batch: Batch, rows: int) -> np.ndarray:
    """The fields of `PaddedPrompts`, end to end, so that one copy takes them to the device."""
    tokens, lasts = np.zeros((2, rows), dtype=np.int64), np.zeros((2, MOST_PROMPTS), dtype=np.int64)
    used = sum(span.length for span in batch.spans)
    if used:
        tokens[:, :used] = np.concatenate(batch.chunks), row_indices(batch.spans)
        lasts[:, : len(batch.spans)] = np.array([(s.slot, s.row + s.length - 1) for s in batch.spans]).T
    # Padding rows are attended too, or the rest of the model would be given whatever memory held.
    padding = [Tile(row, min(TILE_ROWS, rows - row), 0, SPARE) for row in range(used, rows, TILE_ROWS)]
    listed = [*prefill_tiles(batch.spans), *padding]
    # Each prompt, and the padding, may end in a tile that is not full.
    tiles = np.zeros((rows // TILE_ROWS + MOST_PROMPTS + 1, 4), dtype=np.int32)
    tiles[: len(listed)] = listed
    return np.concatenate([tokens.ravel(), lasts.ravel(), tiles.view(np.int64).ravel()])


def _unpack(inputs: torch.Tensor, rows: int) -> PaddedPrompts:
    sizes = [rows, rows, MOST_PROMPTS, MOST_PROMPTS]
    token_ids, positions, slots, last_rows, tiles = inputs.split([*sizes, len(inputs) - sum(sizes)])
    return PaddedPrompts(token_ids, positions, slots, last_rows, tiles.view(torch.int32).view(-1, 4))
