"""A Triton kernel that cuts a projection into queries, keys and values, with their norms and RoPE."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.waiting import prefetch_row, start_next, wait


@triton.jit
def load_parts(places, mask, PARTS: tl.constexpr, SIZE: tl.constexpr):
    # The sum of PARTS matrices, each of which has SIZE elements for every block.
    total = tl.load(places, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(places + tl.num_programs(0).to(tl.int64) * (part * SIZE), mask, 0.0)
    return total


@triton.jit
def _make_head(
    x,
    gain,
    cos,
    sin,
    out,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # The first ROTARY columns are rotated, each with the one that is half as many away.
    column = tl.arange(0, BLOCK)
    values = load_parts(x + column, column < SIZE, PARTS, SIZE)
    factor = 1.0
    if ROTARY:
        is_low, is_rotated = column < ROTARY // 2, column < ROTARY
        partner = tl.where(is_low, column + ROTARY // 2, column - ROTARY // 2)
        partners = load_parts(x + partner, is_rotated, PARTS, SIZE)
        cosines = tl.load(cos + column, is_rotated, 1.0).to(tl.float32)
        sines = tl.load(sin + column, is_rotated, 0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + column, column < SIZE, 0.0).to(tl.float32)
        if ROTARY:
            partners *= tl.load(gain + partner, is_rotated, 0.0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(values * values) / SIZE + EPSILON)
        values *= gains
    if ROTARY:
        values = values * cosines + tl.where(is_low, -partners, partners) * sines
    tl.store(out + column, (values * factor).to(out.dtype.element_ty), column < SIZE)


@triton.jit
def split_heads(
    x,
    cos,
    sin,
    q_gain,
    k_gain,
    q,
    k,
    v,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    EPSILON: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # A block makes one head of one token. A row of `x` holds a token's queries, keys and values in turn.
    # `x` has a matrix for each of the PARTS that add up to the projection.
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    number = tl.program_id(0).to(tl.int64)
    token, head = number // ALL, number % ALL
    x += number * SIZE
    if ROTARY:
        cos += token * ROTARY
        sin += token * ROTARY
    if q_gain is not None:
        prefetch_row(q_gain, SIZE, BLOCK, OVERLAP)
    if k_gain is not None:
        prefetch_row(k_gain, SIZE, BLOCK, OVERLAP)
    wait(OVERLAP)
    start_next(OVERLAP)
    if head < HEADS:
        _make_head(
            x, q_gain, cos, sin, q + (token * HEADS + head) * SIZE, PARTS, SIZE, ROTARY, EPSILON, BLOCK
        )
    elif head < HEADS + KV_HEADS:
        key = token * KV_HEADS + head - HEADS
        _make_head(x, k_gain, cos, sin, k + key * SIZE, PARTS, SIZE, ROTARY, EPSILON, BLOCK)
    else:
        value = token * KV_HEADS + head - HEADS - KV_HEADS
        _make_head(x, None, cos, sin, v + value * SIZE, PARTS, SIZE, 0, EPSILON, BLOCK)
