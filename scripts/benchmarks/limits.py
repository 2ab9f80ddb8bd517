"""What the machine allows a decoder: its memory bandwidth, and its matmuls with nothing between them."""

import math
from collections.abc import Iterable

import torch

from aotc.bench.timing import seconds_per_call
from aotc.ir.plan import Call, Program, Weight, tensors_read, walk
from aotc.ops.library import QUANTIZED_LINEAR


def bandwidth(data: torch.Tensor) -> float:
    """Bytes a second that a sum reads, at best."""
    # A GPU reads it too fast for a wait after each sum to go unnoticed.
    count, wait = (30, torch.cuda.synchronize) if data.is_cuda else (3, lambda: None)
    return data.nbytes / min(seconds_per_call(data.sum, count, wait) for _ in range(5))


def weight_bytes(weights: Iterable[Weight]) -> int:
    """What these take in the dtype that they run in, unquantized. Tied weights count once."""
    distinct = {frozenset(w.tied) or w.name: w for w in weights}.values()
    return sum(math.prod(w.type.shape) * getattr(torch, w.type.dtype).itemsize for w in distinct)


def bytes_per_step(program: Program) -> int:
    """The weights that a step reads: all, less an embedding that is not also the output head."""
    weights = program.weights.values()
    return weight_bytes(w for w in weights if "embed_tokens" not in w.name)


class Matmuls:
    """A program's linear layers, on random weights, run by torch's BLAS."""

    def __init__(self, program: Program, device: str, dtype: str) -> None:
        calls = [step for step in walk(program.variants[0].steps) if isinstance(step, Call)]
        shapes = [
            piece.inputs[tensors_read(step)[1]].shape
            for piece in (program.pieces[call.piece] for call in calls)
            for step in piece.steps
            if step.op in ("aten.linear.default", QUANTIZED_LINEAR)
        ]
        self._device = device
        self._weights = [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in shapes]

    def seconds(self, tokens: int) -> float:
        """One pass over a prompt. The output head, which is last, gets one row."""
        *layers, head = self._weights
        rows = {w.shape[1]: w.new_empty(tokens, w.shape[1]).normal_() for w in self._weights}

        def run() -> None:
            for weight in layers:
                torch.nn.functional.linear(rows[weight.shape[1]], weight)
            torch.nn.functional.linear(rows[head.shape[1]][:1], head)

        run()
        return seconds_per_call(run, 1, torch.cuda.synchronize if self._device == "cuda" else lambda: None)

    def operations(self, tokens: int) -> int:
        """The multiplications and additions in that pass."""
        return 2 * (tokens * sum(weight.numel() for weight in self._weights[:-1]) + self._weights[-1].numel())
