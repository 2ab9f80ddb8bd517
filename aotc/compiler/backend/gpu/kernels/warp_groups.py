"""Prefill attention for `sm_90`, in which three groups of four warps each have one job.

One group copies keys and values from their pages into rings of buffers in shared memory. Each of the others
attends one head of a tile's queries over them. It starts the products of this block's keys and the last
block's values together, and the two groups do not wait for each other, so one has the tensor cores while the
other takes its softmax. Only Gluon, Triton's lower language, can say that. The interpreter cannot run it.

A ring is its buffers, and for each a barrier that says it is full and one that says it is free. Block number
`n` uses buffer `n % STAGES`, and completes phase `n // STAGES` of both barriers. Never initialize a barrier
that no group uses: Triton 3.6 puts the groups' arguments in its place, and the two writes race.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

# Triton 3.6 has the second name of each.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_await_group = getattr(gl, "barrier", None) or gl.thread_barrier

_STAGES = gl.constexpr(2)
_LOG2_E = gl.constexpr(1.4426950408889634)


@gluon.constexpr_function
def _by_rows(width):
    # A thread moves 16 bytes at a time.
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _product(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _new_ring(dtype: gl.constexpr, BLOCK: gl.constexpr, WIDTH: gl.constexpr):
    buffers = gl.allocate_shared_memory(dtype, [_STAGES, BLOCK, WIDTH], gl.NVMMASharedLayout(128, 16))
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        # Each thread that copies arrives, and one thread of each group that reads.
        mbarrier.init(full.index(stage), 128)
        mbarrier.init(free.index(stage), 2)
    return buffers, full, free


@gluon.jit
def _await_block(ring, number):
    mbarrier.wait(ring[1].index(number % _STAGES), number // _STAGES & 1)


@gluon.jit
def _release_block(ring, number):
    _await_group()
    mbarrier.arrive(ring[2].index(number % _STAGES))


@gluon.jit
def _copy_block(
    source, ring, pages, number, stop, KV_HEADS: gl.constexpr, D: gl.constexpr, PAGE: gl.constexpr
):
    buffers, full, free = ring
    BLOCK: gl.constexpr = buffers.shape[1]
    layout: gl.constexpr = _by_rows(buffers.shape[2])
    token = gl.arange(0, PAGE, gl.SliceLayout(1, layout))[:, None]
    d = gl.arange(0, buffers.shape[2], gl.SliceLayout(0, layout))[None, :]
    stage, at = number % _STAGES, number * BLOCK
    held = ()
    for part in gl.static_range(BLOCK // PAGE):
        held += (gl.load(pages + at // PAGE + part, at + part * PAGE < stop, 0),)  # type: ignore[assignment]
    # A new barrier lets a wait for the phase before its first pass.
    mbarrier.wait(free.index(stage), (number // _STAGES & 1) ^ 1)
    for part in gl.static_range(BLOCK // PAGE):
        page = source + held[part].to(gl.int64) * (PAGE * KV_HEADS * D)
        # What is masked becomes 0. Slots past the end may hold NaN, which a weight of 0 would not cancel.
        _copy(
            buffers.index(stage).slice(part * PAGE, PAGE),
            page + (token * (KV_HEADS * D) + d),
            (token < stop - at - part * PAGE) & (d < D),
        )
    async_copy.mbarrier_arrive(full.index(stage), increment_count=False)


@gluon.jit
def _copy_context(
    keys, values, k_ring, v_ring, pages, stop,
    KV_HEADS: gl.constexpr, DK: gl.constexpr, DV: gl.constexpr, PAGE: gl.constexpr,
):  # fmt: skip
    # In the order in which they are read, and their buffers freed: a block's keys before the last's values.
    blocks = gl.cdiv(stop, k_ring[0].shape[1])
    for number in range(blocks + 1):
        if number < blocks:
            _copy_block(keys, k_ring, pages, number, stop, KV_HEADS, DK, PAGE)
        if number > 0:
            _copy_block(values, v_ring, pages, number - 1, stop, KV_HEADS, DV, PAGE)


@gluon.jit
def _start_scores(q, k_ring, number):
    k = k_ring[0].index(number % _STAGES)
    unused = gl.full([q.shape[0], k.shape[0]], 0, gl.float32, _product(k.shape[0]))
    return warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _soften(products, top, total, lead, SCALE: gl.constexpr, MASKED: gl.constexpr):
    # One step of the running softmax. The first query is `lead` tokens after the block's first key.
    if MASKED:
        query = gl.arange(0, products.shape[0], gl.SliceLayout(1, products.type.layout))
        key = gl.arange(0, products.shape[1], gl.SliceLayout(0, products.type.layout))
        products = gl.where(key[None, :] <= (lead + query)[:, None], products, float("-inf"))
    new_top = gl.maximum(top, gl.max(products, 1) * (SCALE * _LOG2_E))
    fade = gl.exp2(top - new_top)
    scale = gl.full_like(products, SCALE * _LOG2_E)
    weights = gl.exp2(gl.fma(products, scale, -new_top[:, None]))
    return weights, new_top, total * fade + gl.sum(weights, 1), fade


@gluon.jit
def _add_blocks(state, q, k_ring, v_ring, first, end, start, SCALE: gl.constexpr, MASKED: gl.constexpr):
    # `weights` are those of the block before, whose values `acc` does not have yet.
    weights, acc, top, total = state
    for number in range(first, end):
        _await_block(k_ring, number)
        _await_block(v_ring, number - 1)
        products = _start_scores(q, k_ring, number)
        summing = warpgroup_mma(weights, v_ring[0].index((number - 1) % _STAGES), acc, is_async=True)
        products = warpgroup_mma_wait(1, deps=[products])
        _release_block(k_ring, number)
        lead = start - number * products.shape[1]
        exact, top, total, fade = _soften(products, top, total, lead, SCALE, MASKED)
        # The product reads the registers of `weights` until here, so they must not be reused before.
        acc, weights, exact = warpgroup_mma_wait(0, deps=[summing, weights, exact])
        _release_block(v_ring, number - 1)
        weights = gl.convert_layout(exact.to(weights.dtype), weights.type.layout)
        acc *= gl.convert_layout(fade, gl.SliceLayout(1, acc.type.layout))[:, None]
    return weights, acc, top, total


@gluon.jit
def _attend(
    q_ptr, sinks_ptr, out, q, k_ring, v_ring, row, head, start, count,
    HEADS: gl.constexpr, DK: gl.constexpr, DV: gl.constexpr, SCALE: gl.constexpr, SINKS: gl.constexpr,
):  # fmt: skip
    TILE: gl.constexpr = q.shape[0]
    WIDTH: gl.constexpr = q.shape[1]
    BLOCK: gl.constexpr = k_ring[0].shape[1]
    token = gl.arange(0, TILE, gl.SliceLayout(1, _by_rows(WIDTH)))[:, None]
    d = gl.arange(0, WIDTH, gl.SliceLayout(0, _by_rows(WIDTH)))[None, :]
    q_ptr += (row * HEADS + head) * DK
    q.store(gl.load(q_ptr + (token * (HEADS * DK) + d), (token < count) & (d < DK), 0.0))
    fence_async_shared()
    _await_group()

    top = gl.full([TILE], -1e30, gl.float32, gl.SliceLayout(1, _product(BLOCK)))
    total = gl.zeros_like(top)
    if SINKS:
        top = gl.maximum(top, gl.load(sinks_ptr + head).to(gl.float32) * _LOG2_E)
        total += 1.0
    _await_block(k_ring, 0)
    products = warpgroup_mma_wait(0, deps=[_start_scores(q, k_ring, 0)])
    _release_block(k_ring, 0)
    exact, top, total, _ = _soften(products, top, total, start, SCALE, True)
    weights = gl.convert_layout(exact.to(q.dtype), gl.DotOperandLayout(0, _product(WIDTH), 2))

    state = weights, gl.zeros([TILE, WIDTH], gl.float32, _product(WIDTH)), top, total
    seen, last = gl.maximum(start // BLOCK, 1), (start + count - 1) // BLOCK
    state = _add_blocks(state, q, k_ring, v_ring, 1, seen, start, SCALE, False)
    weights, acc, top, total = _add_blocks(state, q, k_ring, v_ring, seen, last + 1, start, SCALE, True)
    _await_block(v_ring, last)
    summing = warpgroup_mma(weights, v_ring[0].index(last % _STAGES), acc, is_async=True)
    acc, weights = warpgroup_mma_wait(0, deps=[summing, weights])

    # The result goes through the queries' buffer, so that each thread writes 16 bytes at a time.
    q.store((acc * gl.convert_layout(1.0 / total, gl.SliceLayout(1, _product(WIDTH)))[:, None]).to(q.dtype))
    out += (row * HEADS + head) * DV
    gl.store(out + (token * (HEADS * DV) + d), q.load(_by_rows(WIDTH)), (token < count) & (d < DV))


@gluon.jit
def grouped_attention(
    q_ptr, sinks_ptr, keys, values, table, tiles, out, table_width,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DK: gl.constexpr, DV: gl.constexpr, WIDTH: gl.constexpr,
    SCALE: gl.constexpr, SINKS: gl.constexpr, PAGE: gl.constexpr, BLOCK: gl.constexpr, TILE: gl.constexpr,
):  # fmt: skip
    # A block serves two heads of one KV head. If that has an odd number, both groups compute the last.
    GROUP: gl.constexpr = HEADS // KV_HEADS
    PAIRS: gl.constexpr = (GROUP + 1) // 2
    kv_head = gl.program_id(0) // PAIRS % KV_HEADS
    head = kv_head * GROUP + gl.program_id(0) % PAIRS * 2
    other = gl.minimum(head + 1, kv_head * GROUP + GROUP - 1)
    tile = tiles + gl.program_id(0) // (PAIRS * KV_HEADS) * 4
    row, count, start = gl.load(tile).to(gl.int64), gl.load(tile + 1), gl.load(tile + 2)
    pages = table + gl.load(tile + 3).to(gl.int64) * table_width
    if count == 0:
        return

    dtype: gl.constexpr = q_ptr.dtype.element_ty
    queries = gl.allocate_shared_memory(dtype, [2, TILE, WIDTH], gl.NVMMASharedLayout(128, 16))
    k_ring, v_ring = _new_ring(dtype, BLOCK, WIDTH), _new_ring(dtype, BLOCK, WIDTH)
    keys += kv_head * DK
    values += kv_head * DV
    gl.warp_specialize(
        [
            (_attend, (q_ptr, sinks_ptr, out, queries.index(0), k_ring, v_ring, row, head, start, count,
                       HEADS, DK, DV, SCALE, SINKS)),
            (_attend, (q_ptr, sinks_ptr, out, queries.index(1), k_ring, v_ring, row, other, start, count,
                       HEADS, DK, DV, SCALE, SINKS)),
            (_copy_context, (keys, values, k_ring, v_ring, pages, start + count, KV_HEADS, DK, DV, PAGE)),
        ],
        [4, 4],
        [224, 56],  # registers for a thread of the last two groups, which leaves 224 for the first
    )  # fmt: skip
