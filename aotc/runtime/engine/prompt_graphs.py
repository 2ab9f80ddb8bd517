"""Keeps the CUDA graphs of steps with short prompts, whose kernels take less time to run than to launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch

from aotc.layers.layout import TILE_ROWS, Tile, prefill_tiles, row_indices
from aotc.layers.memory import SPARE
from aotc.runtime.device import Device
from aotc.runtime.engine.batch import Batch
from aotc.runtime.engine.graphs import Choose, Replay, capture_modes
from aotc.runtime.sampling.sampler import Mode

if TYPE_CHECKING:
    from aotc.runtime.stats import Stats

# All of these are even, so that each input starts on the 16-byte boundary that compiled code expects.
_ROWS = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512)
_MIXED_ROWS = (64, 128, 192, 256, 384, 512, 768, 1024)
_DECODES = (16, 64, 256)
MOST_PROMPTS = 8
# Rows times the square of the hidden size. Past this, a layer takes longer to run than to launch.
_MOST_MIXED_WORK = 1 << 31


class Shape(NamedTuple):
    """A padded step. Any of its first `decodes` rows may be a decode, and the others serve prompts."""

    rows: int
    decodes: int


class PaddedStep(NamedTuple):
    """A step on the device. Padding belongs to the spare slot, and unused tiles have no rows.

    `slots`, `last_rows` and `last_positions` have an entry for each span. A decode's token id is left out.
    """

    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    last_rows: torch.Tensor
    last_positions: torch.Tensor
    decode_slots: torch.Tensor
    decode_positions: torch.Tensor
    tiles: torch.Tensor


# The logits of a step's last rows.
Prefill: TypeAlias = Callable[[PaddedStep], torch.Tensor]


@dataclass
class _PromptGraph:
    """The packed inputs of one shape, the modes in which it has come, and the steps that are captured."""

    inputs: torch.Tensor
    seen: set[Mode] = field(default_factory=set)
    replays: dict[Mode, Replay] = field(default_factory=dict)


def step_shapes(step_tokens: int, slots: int, hidden_size: int) -> list[Shape]:
    """Those that are worth a graph. A step takes the first that it fits."""
    # One slot is the prompt's.
    decodes = [size for size, less in zip(_DECODES, (0, *_DECODES), strict=False) if less < slots - 1]
    mixed = [
        Shape(rows, size)
        for rows in _MIXED_ROWS
        for size in decodes
        if size < rows <= _MOST_MIXED_WORK // hidden_size**2
    ]
    return [shape for shape in [*(Shape(rows, 0) for rows in _ROWS), *mixed] if shape.rows <= step_tokens]


def most_spans(slots: int) -> int:
    """The most rows of logits in any step."""
    return max(slots + 1, _DECODES[-1] + MOST_PROMPTS)


class PromptGraphs:
    """Pads a step with prompts to one of `shapes`, and captures a shape when it comes a second time.

    So a process's first token waits for no capture. That step is padded too, so it rounds as a replay does.
    """

    def __init__(
        self, prefill: Prefill, choose: Choose, device: Device, shapes: Sequence[Shape], stats: "Stats"
    ) -> None:
        self._prefill, self._choose = prefill, choose
        self._device = device
        self._stats = stats
        self._shapes = shapes
        self._graphs: dict[Shape, _PromptGraph] = {}

    def capture_all(self) -> None:
        """Captures every graph now, the largest first so that the rest fit in its memory."""
        for shape in sorted(self._shapes, reverse=True):
            self._capture(shape, list(Mode))

    def run(self, batch: Batch) -> bool:
        """Runs `batch`, unless it has too many prompts, decodes or tokens."""
        shape, mode = next((each for each in self._shapes if _fits(batch, each)), None), batch.mode
        if shape is None:
            return False
        if shape in self._graphs and mode in self._graphs[shape].seen:
            self._capture(shape, (mode,))
            self._fill(batch, shape).replays[mode]()
            self._stats.count("prompt_graph_replays")
        else:
            graph = self._fill(batch, shape)
            graph.seen.add(mode)
            step = _unpack(graph.inputs, shape)
            self._end(step, self._prefill(step), mode)
        return True

    def _end(self, step: PaddedStep, logits: torch.Tensor, mode: Mode) -> None:
        self._choose(logits, step.slots, step.last_positions, mode)

    def _fill(self, batch: Batch, shape: Shape) -> _PromptGraph:
        packed = _pack(batch, shape)
        if shape in self._graphs:
            self._device.write(self._graphs[shape].inputs, packed)
        else:
            self._graphs[shape] = _PromptGraph(self._device.upload(packed))
        return self._graphs[shape]

    def _capture(self, shape: Shape, modes: Sequence[Mode]) -> None:
        known = self._graphs[shape].replays if shape in self._graphs else {}
        if missing := [mode for mode in modes if mode not in known]:
            # A capture runs the step first. It gets only padding, or a prompt's state would advance twice.
            graph = self._fill(Batch(), shape)
            step = _unpack(graph.inputs, shape)
            forward, end = partial(self._prefill, step), partial(self._end, step)
            graph.replays |= capture_modes(self._device, forward, end, missing)
            graph.seen.update(missing)
            self._stats.count("prompt_graph_captures")


def _fits(batch: Batch, shape: Shape) -> bool:
    is_same_kind = batch.decodes <= shape.decodes and bool(batch.decodes) == bool(shape.decodes)
    return is_same_kind and batch.rows <= shape.rows and len(batch.chunks) <= MOST_PROMPTS


def _pack(batch: Batch, shape: Shape) -> np.ndarray:
    """The fields of `PaddedStep`, end to end, so that one copy takes them to the device."""
    rows, count, used = shape.rows, batch.decodes, batch.rows
    tokens = np.zeros((2, rows), dtype=np.int64)
    lasts = np.zeros((3, shape.decodes + MOST_PROMPTS), dtype=np.int64)
    decodes = np.zeros((2, shape.decodes), dtype=np.int64)
    if used:
        tokens[0, count:used], tokens[1, :used] = np.concatenate(batch.chunks), row_indices(batch.spans)
        ends = [(s.slot, s.row + s.length - 1, s.cached + s.length - 1) for s in batch.spans]
        lasts[:, : len(ends)] = np.array(ends).T
        decodes[:, :count] = lasts[::2, :count]
    # Padding rows are attended too, or the rest of the model would be given whatever memory held.
    padding = [Tile(row, min(TILE_ROWS, rows - row), 0, SPARE) for row in range(used, rows, TILE_ROWS)]
    listed = [*prefill_tiles(batch.spans[count:]), *padding]
    # Each prompt, and the padding, may end in a tile that is not full.
    tiles = np.zeros((rows // TILE_ROWS + MOST_PROMPTS + 1, 4), dtype=np.int32)
    tiles[: len(listed)] = listed
    return np.concatenate([tokens.ravel(), lasts.ravel(), decodes.ravel(), tiles.view(np.int64).ravel()])


def _unpack(inputs: torch.Tensor, shape: Shape) -> PaddedStep:
    sizes = [*[shape.rows] * 2, *[shape.decodes + MOST_PROMPTS] * 3, *[shape.decodes] * 2]
    parts = PaddedStep(*inputs.split([*sizes, len(inputs) - sum(sizes)]))
    return parts._replace(tiles=parts.tiles.view(torch.int32).view(-1, 4))
