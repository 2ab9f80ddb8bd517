"""Triton kernels that choose each token's experts, and group the resulting pairs by expert."""

import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels.linear import wait_for_earlier

_TAKEN = tl.constexpr(-(2**31))
_NAN = tl.constexpr(2**31 - 1)


@triton.jit
def _softmax(scores, is_real):
    scores = tl.where(is_real, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 0))
    return weights / tl.sum(weights, 0)


@triton.jit
def _flip_negative(bits):
    # Turns the bits of floats into integers of the same order, and back.
    return bits ^ ((bits >> 31) & _NAN)


@triton.jit
def top_choices(
    scores,
    values,
    ids,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SOFTMAX: tl.constexpr,
    SHARES: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # A warp finds the top k of one row, or of its SOFTMAX. NaN is the greatest, and the first of equals wins.
    # The values are then divided by their sum if SHARES is 1, and become their own softmax if it is 2.
    row = tl.program_id(0).to(tl.int64) + wait_for_earlier(OVERLAP)
    column, place = tl.arange(0, triton.next_power_of_2(WIDTH)), tl.arange(0, triton.next_power_of_2(CHOSEN))
    given = tl.load(scores + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if SOFTMAX:
        given = _softmax(given, column < WIDTH)
    keys = tl.where(given != given, _NAN, _flip_negative(given.to(tl.int32, bitcast=True)))
    keys = tl.where(column < WIDTH, keys, _TAKEN)
    tops, winners = tl.zeros(place.shape, tl.int32), tl.zeros(place.shape, tl.int32)
    for turn in tl.static_range(CHOSEN):
        top = tl.max(keys, 0)
        winner = tl.min(tl.where(keys == top, column, WIDTH), 0)
        keys = tl.where(column == winner, _TAKEN, keys)
        tops, winners = tl.where(place == turn, top, tops), tl.where(place == turn, winner, winners)
    result = _flip_negative(tops).to(tl.float32, bitcast=True)
    if SHARES == 1:
        result /= tl.sum(result, 0)
    elif SHARES == 2:
        result = _softmax(result, place < CHOSEN)
    tl.store(values + row * CHOSEN + place, result.to(values.dtype.element_ty), place < CHOSEN)
    tl.store(ids + row * CHOSEN + place, winners, place < CHOSEN)


@triton.jit
def _expert_of(loaded, is_pair, EXPERTS: tl.constexpr):
    # Every pair gets some expert, so that no tile is left unwritten. The caller loads, since Inductor takes a
    # pointer to be written to if it goes into a function whose result leads to a store's address.
    return tl.where(is_pair, tl.minimum(tl.maximum(loaded.to(tl.int32), 0), EXPERTS - 1), EXPERTS)


@triton.jit
def group_pairs(
    ids,
    order,
    owners,
    pairs,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # A counting sort, with a block for each expert. `order` gets tiles of pairs, and `owners` each tile's
    # expert, with -1 in what is unused. Room is left for one short tile of each expert that may have pairs.
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    ids += wait_for_earlier(OVERLAP)
    earlier, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in tl.range(0, pairs, BLOCK, loop_unroll_factor=4):
        is_pair = first + lane < pairs
        found = _expert_of(tl.load(ids + first + lane, is_pair, 0), is_pair, EXPERTS)
        earlier += (found < expert).to(tl.int32)
        own += (found == expert).to(tl.int32)
    before = tl.sum(earlier, 0)
    start = (before // TILE + tl.minimum(expert, before)) * TILE
    # Each lane writes a run of its own. A pair's result does not depend on its place.
    places, stop = start + tl.cumsum(own, 0) - own, start + tl.sum(own, 0)
    for first in tl.range(0, pairs, BLOCK, loop_unroll_factor=4):
        is_pair = first + lane < pairs
        is_own = _expert_of(tl.load(ids + first + lane, is_pair, 0), is_pair, EXPERTS) == expert
        tl.store(order + places, first + lane, is_own)
        places += is_own.to(tl.int32)
    through = before + stop - start
    end = (through // TILE + tl.minimum(expert + 1, through)) * TILE
    for first in range(stop, end, BLOCK):
        tl.store(order + first + lane, -1, first + lane < end)
    for first in range(start // TILE, end // TILE, BLOCK):
        tile = first + lane
        tl.store(owners + tile, tl.where(tile * TILE < stop, expert, -1), tile < end // TILE)
