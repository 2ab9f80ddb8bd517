"""The kernels of Mamba-2's scan. A block keeps some rows of one head's state in registers for a span."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aotc.compiler.backend.gpu.kernels.recurrent import (
    blocks_for,
    decay_between,
    find_span,
    power_of_two,
    store_state,
    sum_decays,
)

# The elements of the state in a block, its warps, and the tokens that it loads ahead.
_DECODE = (2048, 4, 1)
_TOKENS = (1024, 1, 6)
# By chunks, smaller states are padded, so that the matmuls have few shapes. Wider ones do not fit in a block.
_CHUNKED_ROWS, _NARROWEST_CHUNKED, _WIDEST_CHUNKED = 32, 64, 256


@triton.jit
def scan_tokens(
    x_ptr,
    decay_ptr,
    b_ptr,
    c_ptr,
    states,
    spans,
    out,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    DECODE: tl.constexpr,
):
    head = tl.program_id(0) // BLOCKS % HEADS
    first, length, continues, slot = find_span(spans, tl.program_id(0) // (BLOCKS * HEADS), DECODE)
    p = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    n = tl.arange(0, WIDTH_PAD)
    kept = states + (slot * HEADS + head) * (SIZE * WIDTH) + p[:, None] * WIDTH + n[None, :]
    is_kept = (p < SIZE)[:, None] & (n < WIDTH)[None, :] & (length > 0)
    state = tl.load(kept, is_kept & continues, 0.0).to(tl.float32)
    for token in tl.range(0, length, num_stages=STAGES):
        own = (first + token) * HEADS + head
        shared = (first + token) * GROUPS + head // (HEADS // GROUPS)
        x = tl.load(x_ptr + own * SIZE + p, p < SIZE, 0.0).to(tl.float32)
        b = tl.load(b_ptr + shared * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
        c = tl.load(c_ptr + shared * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
        state = state * tl.exp(tl.load(decay_ptr + own).to(tl.float32)) + x[:, None] * b[None, :]
        tl.store(out + own * SIZE + p, tl.sum(state * c[None, :], 1), p < SIZE)
    store_state(kept, state, is_kept)


@triton.jit
def scan_chunks(
    x_ptr,
    decay_ptr,
    b_ptr,
    c_ptr,
    states,
    spans,
    out,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    # Within a chunk the scan is attention, weighted by the decay. The state is held transposed.
    head = tl.program_id(0) // BLOCKS % HEADS
    first, length, continues, slot = find_span(spans, tl.program_id(0) // (BLOCKS * HEADS), False)
    p = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    n = tl.arange(0, WIDTH_PAD)
    kept = states + (slot * HEADS + head) * (SIZE * WIDTH) + p * WIDTH + n[:, None]
    is_kept = (p < SIZE) & (n < WIDTH)[:, None] & (length > 0)
    state = tl.load(kept, is_kept & continues, 0.0).to(tl.float32)
    token = tl.arange(0, CHUNK)
    own_offsets = token[:, None] * (HEADS * SIZE) + p
    shared_offsets = token[:, None] * (GROUPS * WIDTH) + n[None, :]
    for start in range(0, length, CHUNK):
        own = (first + start) * HEADS + head
        shared = (first + start) * GROUPS + head // (HEADS // GROUPS)
        is_row = start + token < length
        is_own, is_shared = is_row[:, None] & (p < SIZE), is_row[:, None] & (n < WIDTH)[None, :]
        x = tl.load(x_ptr + own * SIZE + own_offsets, is_own, 0.0).to(tl.float32)
        b = tl.load(b_ptr + shared * WIDTH + shared_offsets, is_shared, 0.0)
        c = tl.load(c_ptr + shared * WIDTH + shared_offsets, is_shared, 0.0)
        sums, total = sum_decays(decay_ptr + own + token * HEADS, is_row)
        scores = tl.dot(c, tl.trans(b)) * decay_between(sums, CHUNK)
        result = tl.dot(c, state.to(c.dtype)) * tl.exp(sums)[:, None]
        result = tl.dot(scores.to(c.dtype), x.to(c.dtype), result)
        tl.store(out + own * SIZE + own_offsets, result, is_own)
        left = x * tl.exp(total - sums)[:, None]
        state = tl.dot(tl.trans(b), left.to(b.dtype), state * tl.exp(total))
    store_state(kept, state, is_kept)


def decode(x: Tensor, decay: Tensor, b: Tensor, c: Tensor, states: Tensor, slots: Tensor) -> Tensor:
    """The result for one token of each sequence."""
    return _by_tokens(x, decay, b, c, states, slots, True)


def prefill(
    x: Tensor, decay: Tensor, b: Tensor, c: Tensor, states: Tensor, spans: Tensor, tiles: Tensor
) -> Tensor:
    """Takes chunks on tensor cores in bfloat16. They would round float32, and float16 could overflow."""
    width = max(power_of_two(b.shape[2]), _NARROWEST_CHUNKED)
    if b.dtype != torch.bfloat16 or c.dtype != torch.bfloat16 or width > _WIDEST_CHUNKED:
        return _by_tokens(x, decay, b, c, states, spans, False)
    out, constants = x.new_empty(x.shape), _constants(x, b, width, _CHUNKED_ROWS)
    scan_chunks[spans.shape[0] * x.shape[1] * constants["BLOCKS"],](
        x, decay, b, c, states, spans, out,
        **constants, CHUNK=64 if width < _WIDEST_CHUNKED else 32, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out


def _by_tokens(
    x: Tensor, decay: Tensor, b: Tensor, c: Tensor, states: Tensor, spans: Tensor, decodes: bool
) -> Tensor:
    elements, warps, stages = _DECODE if decodes else _TOKENS
    width = power_of_two(b.shape[2])
    block = min(blocks_for(elements, width), power_of_two(x.shape[2]))
    out, constants = x.new_empty(x.shape), _constants(x, b, width, block)
    scan_tokens[spans.shape[0] * x.shape[1] * constants["BLOCKS"],](
        x, decay, b, c, states, spans, out, **constants, STAGES=stages, DECODE=decodes, num_warps=warps
    )
    return out


def _constants(x: Tensor, b: Tensor, width_pad: int, block: int) -> dict[str, int]:
    return {
        "HEADS": x.shape[1],
        "GROUPS": b.shape[1],
        "SIZE": x.shape[2],
        "WIDTH": b.shape[2],
        "WIDTH_PAD": width_pad,
        "BLOCK": block,
        "BLOCKS": blocks_for(x.shape[2], block),
    }
