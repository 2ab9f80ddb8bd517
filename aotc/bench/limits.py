"""What the machine allows a decoder: its memory bandwidth, and torch's matmuls with nothing between them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from aotc.bench.timing import seconds_per_call
from aotc.bench.work import Product
from aotc.ops.dispatch import find_dtype

# Far more than any cache holds.
_DATA_BYTES = {"cpu": 1 << 30, "cuda": 4 << 30}
_SQUARE = {"cpu": 1024, "cuda": 8192}


class Machine:
    """Measures a device. Every method measures afresh, since a shared machine changes by the minute.

    Make it before the model, whose KV cache may take all the memory that is left.
    """

    def __init__(self, device: str, dtype: str) -> None:
        self._kind, element = torch.device(device).type, find_dtype(dtype)
        self._data = torch.empty(_DATA_BYTES[self._kind] // element.itemsize, device=device, dtype=element)
        self._data.view(1024, -1).copy_(self._data.new_empty(len(self._data) // 1024).normal_())

    def bandwidth(self) -> float:
        """Bytes a second that a sum reads, at best."""
        # A GPU reads it too fast for a wait after each sum to go unnoticed.
        count = 10 if self._kind == "cuda" else 1
        return self._data.nbytes / min(
            self._time(self._data.view(torch.float32).sum, count) for _ in range(5)
        )

    def matmul_rate(self) -> float:
        """Operations a second in a large product, at best."""
        side = _SQUARE[self._kind]
        matrix = self._data[: side * side].view(side, side)
        return 2 * side**3 / min(self._time(partial(torch.mm, matrix, matrix), 2) for _ in range(3))

    def matmul_seconds(self, products: Sequence[tuple[Product, int]]) -> float:
        """The time of each product for its number of rows. Experts count as one matrix."""
        operands, start = [], 0
        for product, rows in products:
            size = product.outputs * product.inputs
            start = start if start + size <= len(self._data) else 0
            weight = self._matrix(start, product.outputs, product.inputs)
            operands.append((self._matrix(0, rows, product.inputs), weight))
            start += size

        def run() -> None:
            for x, weight in operands:
                torch.nn.functional.linear(x, weight)

        return self._time(run, 1)

    def _matrix(self, start: int, rows: int, columns: int) -> torch.Tensor:
        if rows * columns > len(self._data):
            self._data = self._data.repeat(-(-rows * columns // len(self._data)))
        return self._data[start : start + rows * columns].view(rows, columns)

    def _time(self, call: Callable[[], object], count: int) -> float:
        return seconds_per_call(call, count, torch.cuda.synchronize if self._kind == "cuda" else lambda: None)
