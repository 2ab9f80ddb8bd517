"""Serves a GPU's program with a tensor that stayed on the CPU.

`module.cuda()` moves only parameters and buffers. A forward reads any other as `self.mean.to(x.device)`,
as an index or as a scalar, and a trace on the CPU cannot tell that it will stay behind.
"""

import torch


class Mirror:
    """`copy` is on `device`, and has the values of `tensor` after each `refresh`."""

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.tensor = tensor
        # Made outside inference mode, or a call outside it could not write to them.
        with torch.inference_mode(False):
            self._seen = _bytes(tensor).clone()
            self.copy = tensor.detach().to(device, copy=True)

    def refresh(self) -> None:
        """Copies the values if they have changed. The comparison does not wait for the GPU."""
        now = _bytes(self.tensor)
        if not torch.equal(now, self._seen):
            self.copy.copy_(self.tensor.detach())
            self._seen.copy_(now)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).view(torch.uint8)
