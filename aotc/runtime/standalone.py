"""Runs a module that traced whole, with no need of its source."""

from typing import Any

import torch

from aotc.ops.signature import Signature
from aotc.runtime.inference import refuse_autocast, refuse_gradient
from aotc.runtime.rank import Rank
from aotc.runtime.steps import bind_arg


class Standalone:
    """A program that takes the eager module's arguments and gives its results."""

    def __init__(self, rank: Rank, name: str = "forward") -> None:
        self._rank = rank
        self.stats, self.manifest, self.device = rank.stats, rank.manifest, rank.device
        meta = rank.program(name).meta
        defaults = {key: bind_arg(value, rank.device)({}) for key, value in meta["defaults"].items()}
        self._signature = Signature(meta["positional"], defaults)
        self._executor = rank.executor(name, {}, replay=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._signature.bind(args, kwargs)
        refuse_autocast(self.device)
        refuse_gradient(arguments)
        with torch.no_grad():
            return self._executor.call(arguments)

    def warmup(self) -> None:
        """Opens every artifact. A CUDA graph is captured by the first call of its size."""
        self._rank.open_all()
