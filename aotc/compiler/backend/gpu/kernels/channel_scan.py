"""The kernel of Mamba-1's scan. A block keeps the state of some channels in registers for a whole span."""

import triton
import triton.language as tl
from torch import Tensor

from aotc.compiler.backend.gpu.kernels.recurrent import blocks_for, find_span, power_of_two, store_state

# The elements of the state in a block, its warps, and the tokens that it loads ahead.
_DECODE = (1024, 4, 1)
_TOKENS = (256, 1, 3)


@triton.jit
def scan_channels(
    x_ptr,
    step_ptr,
    b_ptr,
    c_ptr,
    rate_ptr,
    states,
    spans,
    out,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    DECODE: tl.constexpr,
):
    first, length, continues, slot = find_span(spans, tl.program_id(0) // BLOCKS, DECODE)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    n = tl.arange(0, WIDTH_PAD)
    offsets = channel[:, None] * WIDTH + n[None, :]
    is_kept = (channel < CHANNELS)[:, None] & (n < WIDTH)[None, :] & (length > 0)
    kept = states + slot * (CHANNELS * WIDTH) + offsets
    rate = tl.load(rate_ptr + offsets, is_kept, 0.0).to(tl.float32)
    state = tl.load(kept, is_kept & continues, 0.0).to(tl.float32)
    for token in tl.range(0, length, num_stages=STAGES):
        row = first + token
        x = tl.load(x_ptr + row * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
        step = tl.load(step_ptr + row * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
        b = tl.load(b_ptr + row * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
        c = tl.load(c_ptr + row * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
        state = state * tl.exp(rate * step[:, None]) + (step * x)[:, None] * b[None, :]
        # transformers rounds the state before it reads it.
        result = tl.sum(state.to(out.dtype.element_ty).to(tl.float32) * c[None, :], 1)
        tl.store(out + row * CHANNELS + channel, result, channel < CHANNELS)
    store_state(kept, state, is_kept)


def decode(
    x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    """The result for one token of each sequence."""
    return _by_tokens(x, step, b, c, rate, states, slots, True)


def prefill(
    x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor, states: Tensor, spans: Tensor, tiles: Tensor
) -> Tensor:
    """Takes a token at a time: every element of the state has its own decay, so no chunk is a matmul."""
    return _by_tokens(x, step, b, c, rate, states, spans, False)


def _by_tokens(
    x: Tensor, step: Tensor, b: Tensor, c: Tensor, rate: Tensor, states: Tensor, spans: Tensor, decodes: bool
) -> Tensor:
    elements, warps, stages = _DECODE if decodes else _TOKENS
    channels, width = rate.shape
    block = blocks_for(elements, power_of_two(width))
    out, blocks = x.new_empty(x.shape), blocks_for(channels, block)
    scan_channels[spans.shape[0] * blocks,](
        x, step, b, c, rate, states, spans, out,
        CHANNELS=channels, WIDTH=width, WIDTH_PAD=power_of_two(width), BLOCK=block, BLOCKS=blocks,
        STAGES=stages, DECODE=decodes, num_warps=warps,
    )  # fmt: skip
    return out
