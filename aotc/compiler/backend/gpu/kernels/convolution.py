"""The kernels of the short causal convolution, whose state is each channel's last `WIDTH - 1` inputs."""

import triton
import triton.language as tl
from torch import Tensor

from aotc.compiler.backend.gpu.kernels.recurrent import blocks_for, find_span, power_of_two, store_state
from aotc.layers.layout import TILE_ROWS

_TILE_CHANNELS, _TILE_WARPS = 32, 4
_END_CHANNELS, _END_WARPS = 128, 4


@triton.jit
def load_bias(bias, channel, CHANNELS: tl.constexpr, BIAS: tl.constexpr):
    if BIAS:
        values = tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
    else:
        values = tl.zeros(channel.shape, tl.float32)
    return values


@triton.jit
def convolve_tiles(
    x,
    weight,
    bias,
    tiles,
    out,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
):
    # Takes the rows before a tile to be of its sequence, so a span's first WIDTH - 1 results are wrong.
    row, length, _, _ = find_span(tiles, tl.program_id(0) // BLOCKS, False)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    token = tl.arange(0, TILE)[:, None]
    mask = (token < length) & (channel < CHANNELS)
    total = tl.zeros([TILE, BLOCK], tl.float32) + load_bias(bias, channel, CHANNELS, BIAS)
    for tap in tl.static_range(WIDTH):
        source = row + token + (tap + 1 - WIDTH)
        inputs = tl.load(x + source * CHANNELS + channel, mask & (source >= 0), 0.0)
        factors = tl.load(weight + channel * WIDTH + tap, channel < CHANNELS, 0.0)
        total += inputs.to(tl.float32) * factors.to(tl.float32)
    tl.store(out + (row + token) * CHANNELS + channel, total, mask)


@triton.jit
def load_inputs(x, state, index, continues, mask, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    # The inputs at `index` within a span. Those before its start are in the state.
    new = tl.load(x + index.to(tl.int64) * CHANNELS, mask & (index >= 0), 0.0)
    old = tl.load(state + (WIDTH - 1 + index), mask & (index < 0) & continues, 0.0)
    return tl.where(index >= 0, new.to(tl.float32), old.to(tl.float32))


@triton.jit
def convolve_ends(
    x,
    weight,
    bias,
    states,
    spans,
    out,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEPT_PAD: tl.constexpr,
    DECODE: tl.constexpr,
):
    # Gives the first WIDTH - 1 results of a span, which read the state, and keeps its last WIDTH - 1 inputs.
    row, length, continues, slot = find_span(spans, tl.program_id(0) // BLOCKS, DECODE)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    token = tl.arange(0, KEPT_PAD)[:, None]
    is_kept = (token < WIDTH - 1) & (channel < CHANNELS) & (length > 0)
    is_result = is_kept & (token < length)
    first = x + row * CHANNELS + channel
    state = states + (slot * CHANNELS + channel) * (WIDTH - 1)
    total = tl.zeros([KEPT_PAD, BLOCK], tl.float32) + load_bias(bias, channel, CHANNELS, BIAS)
    for tap in tl.static_range(WIDTH):
        inputs = load_inputs(first, state, token + (tap + 1 - WIDTH), continues, is_result, CHANNELS, WIDTH)
        total += inputs * tl.load(weight + channel * WIDTH + tap, channel < CHANNELS, 0.0).to(tl.float32)
    kept = load_inputs(first, state, token + (length + 1 - WIDTH), continues, is_kept, CHANNELS, WIDTH)
    tl.store(out + (row + token) * CHANNELS + channel, total, is_result)
    store_state(state + token, kept, is_kept)


def decode(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, slots: Tensor) -> Tensor:
    """The result for one token of each sequence."""
    return _ends(x, weight, bias, states, slots, x.new_empty(x.shape), True)


def prefill(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, spans: Tensor, tiles: Tensor
) -> Tensor:
    """Convolves all tiles at once, and then does again the few rows that need a state."""
    out, constants = x.new_empty(x.shape), _constants(weight, bias, _TILE_CHANNELS)
    convolve_tiles[tiles.shape[0] * constants["BLOCKS"],](
        x, weight, bias, tiles, out, **constants, TILE=TILE_ROWS, num_warps=_TILE_WARPS
    )
    return _ends(x, weight, bias, states, spans, out, False)


def _ends(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, spans: Tensor, out: Tensor, decodes: bool
) -> Tensor:
    constants, kept = _constants(weight, bias, _END_CHANNELS), power_of_two(states.shape[2])
    convolve_ends[spans.shape[0] * constants["BLOCKS"],](
        x, weight, bias, states, spans, out, **constants, KEPT_PAD=kept, DECODE=decodes, num_warps=_END_WARPS
    )
    return out


def _constants(weight: Tensor, bias: Tensor | None, block: int) -> dict[str, int]:
    channels, _, width = weight.shape
    blocks = blocks_for(channels, block)
    return {"CHANNELS": channels, "WIDTH": width, "BIAS": bias is not None, "BLOCK": block, "BLOCKS": blocks}
