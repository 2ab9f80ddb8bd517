"""Copies weights to a GPU through pinned buffers, which all cores fill while the last one is on its way."""

from collections import deque

import torch

_BUFFER_BYTES = 16 << 20
_BUFFERS = 3
_LEAST_BYTES = 1 << 20


class Uploads:
    """The copies of one load. They are ordered on the current stream, and `finish` waits for them."""

    def __init__(self) -> None:
        self._in_flight: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def place(
        self, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, copy: bool
    ) -> torch.Tensor:
        """As `tensor.to(device, dtype, copy=copy)`."""
        if device.type != "cuda" or not tensor.is_cpu or tensor.nbytes < _LEAST_BYTES:
            return tensor.to(device, dtype, copy=copy)
        placed = torch.empty(tensor.shape, dtype=dtype, device=device)
        for source, target in parts(tensor, placed, _BUFFER_BYTES):
            buffer = self._free_buffer()
            staged = buffer[: target.nbytes].view(dtype).view(target.shape)
            target.copy_(staged.copy_(source), non_blocking=True)
            self._in_flight.append((buffer, torch.cuda.current_stream(device).record_event()))
        return placed

    def finish(self) -> None:
        """Waits until every copy has arrived."""
        while self._in_flight:
            self._in_flight.pop()[1].synchronize()

    def _free_buffer(self) -> torch.Tensor:
        if len(self._in_flight) < _BUFFERS:
            return torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        buffer, copied = self._in_flight.popleft()
        copied.synchronize()
        return buffer


def parts(source: torch.Tensor, target: torch.Tensor, most: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Matching parts of two tensors of one shape. Those of `target` are contiguous, within `most` bytes."""
    if target.nbytes <= most:
        return [(source, target)]
    if rows := most // target[0].nbytes:
        return list(zip(source.split(rows), target.split(rows), strict=True))
    return [part for row in zip(source, target, strict=True) for part in parts(*row, most)]
