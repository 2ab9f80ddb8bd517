"""The sizes of the blocks of the kernels for linear layers, as timed on Hopper.

Those for other GPUs fit the 99 KB of shared memory that an sm_89 block may have.
"""

from typing import NamedTuple

import torch
import triton

from aotc.compiler.backend.gpu.stored import HOPPER, Stored
from aotc.quant.layout import RUN

# A block of the one-row kernel: its rows, the bytes of each that it has in flight, and its warps. With less,
# latency bounds it, and not bandwidth. The first is the fastest, and -O3 times them all.
_PLAIN_ROWS = ((2, 4096, 4), (4, 4096, 4), (4, 8192, 8), (8, 2048, 4))
_NARROW_ROWS = ((8, 4096, 4), *_PLAIN_ROWS[:3])
_NARROW_EXPERT_ROWS = ((4, 2048, 4), (8, 2048, 4), (4, 4096, 4), (8, 4096, 8))
_ROWS_BY_BITS = {
    8: ((8, 4096, 8), (8, 2048, 4), (4, 2048, 4), (4, 4096, 8)),
    4: ((8, 1024, 2), (8, 2048, 4), (8, 4096, 8), (4, 2048, 4)),
}
_LEAST_COLUMNS = 32
# What one warp loads of a packed row. In a narrower block, the terms of a sum would lie in threads that are
# not neighbours, and Triton 3.6 then adds up the wrong ones.
_WARP_BYTES = 32 * 16
_MOST_STEPS = 7  # of a packed row. The loop is unrolled, and a longer one runs out of registers.
_MOST_PARTS = 8
TALL_ROWS = 8
_TALL_WIDTHS = (2048, 4096)
_TALL_COLUMNS_AT_ONCE = 16384  # on one multiprocessor, which has registers for so many
_LEAST_TALL_ROUNDS = 4
_SMALL_WEIGHT = 1 << 23  # elements. Such a kernel takes about as long to start and end as to read them.
_PROCESSORS = 132
_STRIP_OUTPUTS = 64  # the rows of Hopper's products
_PREFETCHED = 1 << 21  # elements, which memory delivers in the gap between two kernels


class Tile(NamedTuple):
    """A block of `tile_products`. The columns are split until there are about `blocks` of them."""

    tokens: int
    outputs: int
    columns: int
    warps: int
    stages: int
    blocks: int = 1


class Strip(NamedTuple):
    """A block of `strip_products`, which sums over a `part` of the columns."""

    tokens: int
    outputs: int
    columns: int
    stages: int
    part: int
    prefetched: int
    lingers: bool


def strip(outputs: int, inputs: int, tokens: int, is_gated: bool) -> Strip:
    """The block for a plain weight and about so many `tokens`.

    The columns are split until each multiprocessor has a block. A gate needs whole sums, so it takes fewer.
    """
    tokens, strips = min(max(triton.next_power_of_2(tokens), 16), 64), triton.cdiv(outputs, _STRIP_OUTPUTS)
    is_large = outputs * inputs > _SMALL_WEIGHT
    columns = 64 if tokens == 64 and strips > _PROCESSORS else 128
    steps, wanted = triton.cdiv(inputs, columns), _PROCESSORS // strips
    most = _MOST_PARTS if tokens == 16 else _MOST_PARTS // 2
    parts = 1 if is_gated and wanted < 4 else max(min(wanted, steps // 2, most), 1)
    part = triton.cdiv(steps, parts) * columns
    # A block that has a multiprocessor to itself must keep more loads in flight.
    is_deep = strips <= _PROCESSORS and (tokens == 32 or (tokens == 16 and is_large))
    stages = 7 if is_deep else 5 if columns == 64 else 4
    ahead = min(_PREFETCHED // (outputs * parts), part)
    prefetched = triton.next_power_of_2(ahead) if ahead >= 64 else 0
    return Strip(tokens, _STRIP_OUTPUTS, columns, stages, part, prefetched, is_large)


def row_blocks(weight: Stored, is_routed: bool) -> list[triton.Config]:
    """The candidates for `row_products`, best first."""
    least = _WARP_BYTES * 8 // weight.bits if weight.layout else _LEAST_COLUMNS
    widest = max(triton.next_power_of_2(weight.inputs), least)
    plain = _NARROW_EXPERT_ROWS if is_routed and weight.inputs < 2048 else _PLAIN_ROWS
    is_small = weight.outputs * weight.inputs <= _SMALL_WEIGHT
    if not is_routed and weight.inputs * weight.bits // 8 <= (4096 if is_small else 2048):
        plain = _NARROW_ROWS
    configs = []
    for rows, size, warps in _ROWS_BY_BITS.get(weight.bits, plain):
        wanted = size * 8 // weight.bits
        columns = min(wanted, widest)
        # The threads of a block of packed weights all lie along one row.
        warps = warps * columns // wanted if weight.layout else warps
        configs.append(triton.Config({"BLOCK_N": rows, "BLOCK_K": columns}, warps, 1))
    if weight.layout:
        configs.sort(key=lambda config: weight.inputs > _MOST_STEPS * config.kwargs["BLOCK_K"])
    return configs


def tall_blocks(weight: Stored) -> int:
    """How many blocks of `tall_products` fill the GPU, or 0 if that kernel does not suit `weight`."""
    layout, columns = weight.layout, triton.next_power_of_2(weight.inputs)
    if not layout or layout.element != "int4" or not layout.group or layout.group % RUN:
        return 0
    if weight.capability != HOPPER or columns not in _TALL_WIDTHS or weight.inputs < columns * 7 // 8:
        return 0
    blocks = torch.cuda.get_device_properties(0).multi_processor_count * _TALL_COLUMNS_AT_ONCE // columns
    return blocks if weight.outputs >= _LEAST_TALL_ROUNDS * TALL_ROWS * blocks else 0


def tile(weight: Stored, dtype: torch.dtype, tokens: float) -> Tile:
    """The block for about so many `tokens` to each matrix. Few tokens need many narrow blocks."""
    if dtype == torch.float32:
        return Tile(16 if tokens <= 16 else 32, 32, 32, 4, 2)
    if weight.layout is None or weight.capability < (8, 0):
        return Tile(16, 32, 256, 4, 4) if tokens <= 16 else Tile(64, 64, 128, 4, 3)
    # Such a group may need a scale for each column, in shared memory.
    if weight.layout.group and weight.layout.group % 16:
        return Tile(16 if tokens <= 16 else 64, 64, 64, 4, 3, 264)
    if tokens <= 16 and weight.bits == 4:
        return Tile(16, 64, 256, 4, 3, 528)
    if tokens <= 16:
        return Tile(8, 64, 256, 4, 3, 528) if tokens <= 8 else Tile(16, 64, 128, 4, 4, 528)
    if tokens <= 64:
        return Tile(64, 128, 128, 8, 3, 264)
    # With few columns, these would wait for their scales at each step.
    if weight.capability == HOPPER and weight.layout.group and (weight.experts > 1 or weight.bits == 8):
        return Tile(128, 128, 128, 8, 3, 132)
    return Tile(128, 128, 64, 8, 3, 264)


def part_width(weight: Stored, block: Tile, tokens: float) -> int:
    """How many columns a block sums over. Each part takes at least two steps, so that its loads overlap."""
    steps = triton.cdiv(weight.inputs, block.columns)
    blocks = triton.cdiv(weight.outputs, block.outputs) * -(-tokens // block.tokens)
    parts = max(int(min(block.blocks // blocks, steps // 2, _MOST_PARTS)), 1)
    return triton.cdiv(steps, parts) * block.columns
