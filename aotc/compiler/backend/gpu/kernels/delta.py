"""The kernels of the delta rules, whose decay is for a whole head or for each row of its state.

The columns of a head's state do not affect each other, so a block keeps some of them in registers for a span.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aotc.compiler.backend.gpu.kernels.delta_chunks import NARROWEST_KEY, WIDEST_KEY, by_chunks, inverse_norm
from aotc.compiler.backend.gpu.kernels.recurrent import blocks_for, find_span, power_of_two, store_state

# The elements of the state in a block, its warps, and the tokens that it loads ahead.
_DECODE = (4096, 2, 1)
_TOKENS = (1024, 1, 6)


@triton.jit
def delta_tokens(
    q_ptr,
    k_ptr,
    v_ptr,
    decay_ptr,
    beta_ptr,
    states,
    spans,
    out,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    DK_PAD: tl.constexpr,
    SCALE: tl.constexpr,
    ROW_DECAY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    DECODE: tl.constexpr,
):
    head = tl.program_id(0) // BLOCKS % HEADS
    first, length, continues, slot = find_span(spans, tl.program_id(0) // (BLOCKS * HEADS), DECODE)
    dk = tl.arange(0, DK_PAD)
    dv = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    kept = states + (slot * HEADS + head) * (DK * DV) + dk[:, None] * DV + dv[None, :]
    is_kept = (dk < DK)[:, None] & (dv < DV)[None, :] & (length > 0)
    state = tl.load(kept, is_kept & continues, 0.0).to(tl.float32)
    for token in tl.range(0, length, num_stages=STAGES):
        own = (first + token) * HEADS + head
        shared = (first + token) * KEY_HEADS + head // (HEADS // KEY_HEADS)
        q = tl.load(q_ptr + shared * DK + dk, dk < DK, 0.0).to(tl.float32)
        k = tl.load(k_ptr + shared * DK + dk, dk < DK, 0.0).to(tl.float32)
        v = tl.load(v_ptr + own * DV + dv, dv < DV, 0.0).to(tl.float32)
        beta = tl.load(beta_ptr + own).to(tl.float32)
        if ROW_DECAY:
            state *= tl.exp(tl.load(decay_ptr + own * DK + dk, dk < DK, 0.0).to(tl.float32))[:, None]
        else:
            state *= tl.exp(tl.load(decay_ptr + own).to(tl.float32))
        key_scale = inverse_norm(k, 0)
        update = (v - tl.sum(state * k[:, None], 0) * key_scale) * (beta * key_scale)
        state += k[:, None] * update[None, :]
        result = tl.sum(state * q[:, None], 0) * (inverse_norm(q, 0) * SCALE)
        tl.store(out + own * DV + dv, result, dv < DV)
    store_state(kept, state, is_kept)


def decode(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, slots: Tensor
) -> Tensor:
    """The result for one token of each sequence."""
    return _by_tokens(q, k, v, decay, beta, states, slots, True)


def prefill(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, spans: Tensor, tiles: Tensor
) -> Tensor:
    """Takes chunks on tensor cores in bfloat16, and a token at a time in the other dtypes."""
    if q.dtype == k.dtype == torch.bfloat16 and NARROWEST_KEY <= k.shape[2] <= WIDEST_KEY:
        return by_chunks(q, k, v, decay, beta, states, spans, tiles)
    return _by_tokens(q, k, v, decay, beta, states, spans, False)


def _by_tokens(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor, spans: Tensor, decodes: bool
) -> Tensor:
    elements, warps, stages = _DECODE if decodes else _TOKENS
    _, heads, key_size, value_size = states.shape
    block = min(blocks_for(elements, power_of_two(key_size)), power_of_two(value_size))
    out, blocks = q.new_empty(v.shape), blocks_for(value_size, block)
    delta_tokens[spans.shape[0] * heads * blocks,](
        q, k, v, decay, beta, states, spans, out,
        HEADS=heads, KEY_HEADS=k.shape[1], DK=key_size, DV=value_size, DK_PAD=power_of_two(key_size),
        SCALE=key_size**-0.5, ROW_DECAY=decay.dim() == 3, BLOCK=block, BLOCKS=blocks,
        STAGES=stages, DECODE=decodes, num_warps=warps,
    )  # fmt: skip
    return out
