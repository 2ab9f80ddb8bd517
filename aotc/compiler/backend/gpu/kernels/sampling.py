"""Draws each row's next token, as `aotc.runtime.sampling.sampler` does with torch's operators.

A block reads its row several times, and sorts nothing. A filter keeps the logits from some threshold up, and
each pass narrows the range in which that lies. `top_p` is seldom searched to the end: a token that wins among
more tokens than are kept, and is kept itself, also wins among those that are.
"""

import torch
import triton
import triton.language as tl

from aotc.compiler.backend.gpu.kernels import Launcher
from aotc.ir.plan import TensorType
from aotc.layers.sampling import GOLDEN, MIX_A, MIX_B, SETTINGS, SamplingSpec

_GOLDEN, _MIX_A, _MIX_B, _SETTINGS = map(tl.constexpr, (GOLDEN, MIX_A, MIX_B, SETTINGS))
_LOG2_E = tl.constexpr(1.4426950408889634)
_ONE_BIT = tl.constexpr(32)  # the place of the best token's weight, in a sum of integers
_HALVINGS = tl.constexpr(3)  # between two draws, which each take as long as several
_NEAR_TRIES = tl.constexpr(3)  # passes that expect the k-th logit just above its bound
_MOST_LANES = 8192


@triton.jit
def _load(row, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = start + tl.arange(0, BLOCK)
    return tl.load(row + token, token < WIDTH, float("-inf")).to(tl.float32)


@triton.jit
def _total(lanes):
    # Integers add up alike in any order, so the dtype of the logits, which decides that order, has no effect.
    return tl.sum((lanes * 2.0**_ONE_BIT).to(tl.int64), 0)


@triton.jit
def _extremes(row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # The least logit above -inf, the greatest, which is NaN if any is, and each lane's greatest.
    least, most = tl.full([BLOCK], float("inf"), tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=2):
        logits = _load(row, start, WIDTH, BLOCK)
        least = tl.minimum(least, tl.where(logits > float("-inf"), logits, float("inf")))
        most = tl.maximum(most, logits, tl.PropagateNan.ALL)
    has_nan = tl.max((most != most).to(tl.int32), 0) > 0
    return tl.min(least, 0), tl.where(has_nan, float("nan"), tl.max(most, 0)), most


@triton.jit
def _middle(low, high):
    middle = low * 0.5 + high * 0.5
    return tl.where((low <= middle) & (middle < high), middle, low)


@triton.jit
def _narrow(row, low, high, pivot, wanted, best, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # The threshold is the greatest logit that weighs `wanted` together with all above it. It lies from `low`
    # to `high`, one of which moves to the nearest logit beside `pivot`. With no `scale`, each token weighs 1.
    weights = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], float("inf"), tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=2):
        logits = _load(row, start, WIDTH, BLOCK)
        is_above = logits > pivot
        weight = 1.0 if scale is None else tl.exp2((logits - best) * scale)
        weights = tl.where(is_above, weights + weight, weights)
        above = tl.where(is_above, tl.minimum(above, logits), above)
        below = tl.where(is_above, below, tl.maximum(below, logits))
    if _total(weights) >= wanted:
        low = tl.min(above, 0)
    else:
        high = tl.max(below, 0)
    return low, high


@triton.jit
def _kth(row, low, best, lanes, k, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # The k-th greatest logit. That of the `lanes`' greatest is no greater, is usually it, and takes no pass.
    high = best
    while low < high:
        is_above = lanes > _middle(low, high)
        if tl.sum(is_above.to(tl.int32), 0) >= k:
            low = tl.min(tl.where(is_above, lanes, high), 0)
        else:
            high = tl.max(tl.where(is_above, low, lanes), 0)
    high, tries = best, 0
    while low < high:
        pivot = tl.where(tries < _NEAR_TRIES, low, _middle(low, high))
        low, high = _narrow(row, low, high, pivot, k << _ONE_BIT, best, None, WIDTH, BLOCK)
        tries += 1
    return low


@triton.jit
def _first(row, best, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # The first token whose logit is `best`.
    lane, found = tl.arange(0, BLOCK), tl.full([BLOCK], WIDTH - 1, tl.int32)
    for start in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=4):
        is_best = _load(row, start, WIDTH, BLOCK) == best
        found = tl.where(is_best, tl.minimum(found, start + lane), found)
    return tl.min(found, 0)


@triton.jit
def _log2(x, FAST: tl.constexpr):
    if FAST:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def _noise(token, first, second, FAST: tl.constexpr):
    # The sampler's Gumbel noise in base 2, less a constant.
    bits = (token * _GOLDEN) ^ first
    bits = (bits ^ (bits >> 16)) * _MIX_A + second
    bits = (bits ^ (bits >> 15)) * _MIX_B
    bits = (bits ^ (bits >> 15)) * _MIX_A
    uniform = tl.minimum((bits & 0x7FFFFFFF).to(tl.float32) * 2.0**-31 + 2.0**-32, 1 - 2.0**-24)
    # A series keeps the precision of small values, which give the large noise that lets a rare token win.
    series = uniform * (_LOG2_E + uniform * (_LOG2_E / 2 + uniform * (_LOG2_E / 3)))
    return -_log2(tl.where(uniform < 2.0**-6, series, -_log2(1 - uniform, FAST)), FAST)


@triton.jit
def _draw(row, low, best, scale, floor, key, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FAST: tl.constexpr):
    # Of the logits from `low` up: the winner among those whose scores reach `floor`, and the weight of all.
    first, second = key
    weights, tops = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    starts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, WIDTH, BLOCK):
        logits = _load(row, start, WIDTH, BLOCK)
        scores = tl.where(logits >= low, (logits - best) * scale, float("-inf"))
        weights += tl.exp2(scores)
        noisy = scores + _noise(start + tl.arange(0, BLOCK), first, second, FAST)
        wins = (scores >= floor) & (noisy > tops)
        tops, starts = tl.where(wins, noisy, tops), tl.where(wins, start, starts)
    token = tl.min(tl.where(tops == tl.max(tops, 0), starts + tl.arange(0, BLOCK), WIDTH - 1), 0)
    return token, _total(weights)


@triton.jit
def draw_tokens(
    logits, settings, slots, positions, tokens, bests,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, FAST: tl.constexpr,
):  # fmt: skip
    # A block serves one row. Scores are in base 2.
    number = tl.program_id(0).to(tl.int64)
    row, own = logits + number * WIDTH, settings + tl.load(slots + number) * _SETTINGS
    temperature, top_k, top_p = tl.load(own), tl.load(own + 1).to(tl.int64), tl.load(own + 2)
    floor = tl.load(own + 3).to(tl.float32) * _LOG2_E
    second = tl.load(own + 5).to(tl.int32) + tl.load(positions + number).to(tl.int32) * _GOLDEN
    key = tl.load(own + 4).to(tl.int32), second
    scale = _LOG2_E / tl.maximum(temperature.to(tl.float32), 1e-20)

    low, best, lanes = _extremes(row, WIDTH, BLOCK)
    if (temperature > 0) & (tl.abs(best) < float("inf")):
        if top_k < WIDTH:
            low = _kth(row, low, best, lanes, top_k, WIDTH, BLOCK)
        token, total = _draw(row, low, best, scale, floor, key, WIDTH, BLOCK, FAST)
        wanted = (total.to(tl.float64) * tl.minimum(top_p, 1.0)).to(tl.int64)
        high, drawn = tl.where(top_p < 1, best, low), tl.load(row + token).to(tl.float32)
        while drawn < high:
            low, high = _narrow(row, low, high, drawn, wanted, best, scale, WIDTH, BLOCK)
            if drawn < low:
                for _ in range(_HALVINGS):
                    if low < high:
                        middle = _middle(low, high)
                        low, high = _narrow(row, low, high, middle, wanted, best, scale, WIDTH, BLOCK)
                token = _draw(row, low, best, scale, floor, key, WIDTH, BLOCK, FAST)[0]
                drawn = tl.load(row + token).to(tl.float32)
    else:
        token = _first(row, best, WIDTH, BLOCK)
    tl.store(tokens + number, token)
    tl.store(bests + number, best.to(bests.dtype.element_ty))


class Draw(torch.nn.Module):
    """Gives each row's token and its greatest logit."""

    def __init__(self, width: int) -> None:
        super().__init__()
        block = min(triton.next_power_of_2(width), _MOST_LANES)
        self.constants = {"WIDTH": width, "BLOCK": block}
        self.warps = max(block // 256, 1)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits, settings, slots, positions = inputs
        tokens, bests = slots.new_empty(logits.shape[0]), logits.new_empty(logits.shape[0])
        draw_tokens[logits.shape[0],](
            logits, settings, slots, positions, tokens, bests,
            **self.constants, FAST=int(logits.is_cuda), num_warps=self.warps, num_stages=1,
        )  # fmt: skip
        return tokens, bests


def launcher(spec: SamplingSpec) -> Launcher:
    """The kernel for the logits of `spec`."""
    inputs = {
        "logits": TensorType(("rows", spec.vocab_size), spec.dtype),
        "settings": TensorType(("sequences", SETTINGS), "float64"),
        "slots": TensorType(("rows",), "int64"),
        "positions": TensorType(("rows",), "int64"),
    }
    return Launcher(Draw(spec.vocab_size), inputs)
