"""The checker's process: reads requests from its standard input, and gives a verdict on each artifact."""

import gc
import json
import signal
import sys
from typing import TYPE_CHECKING

from aotc.compiler.backend.request_loop import RequestLoop
from aotc.platform.collector import SELDOM

if TYPE_CHECKING:
    from aotc.compiler.backend.jobs import CheckRequest

_MOST_SECONDS = 1800  # for one artifact, after which it is taken to hang
_HINTS = {
    "cpu": "-O0 builds without compiled code",
    "cuda": "if the GPU is in use, hide it with CUDA_VISIBLE_DEVICES= and name it, as in --target sm_90",
}


def main() -> None:
    """Answers requests until the parent closes the channel or dies."""
    loop = RequestLoop()
    gc.set_threshold(*SELDOM)
    from aotc.checker.artifacts import Checker

    device = json.loads(sys.argv[1])["device"]
    checker = Checker(device)
    if device == "cuda":
        loop.rehearse(_load_libraries)
    gc.freeze()

    def answer(request: "CheckRequest") -> dict[str, str]:
        signal.alarm(_MOST_SECONDS)
        try:
            return checker.verdict(request)
        finally:
            signal.alarm(0)

    loop.serve(answer, _HINTS[device])


def _load_libraries() -> None:
    """CUDA, cuBLAS and cuDNN take seconds to start."""
    import torch

    x = torch.randn(64, 64, 3, 3, device="cuda", dtype=torch.float16)
    (torch.conv2d(x, x).flatten(1) @ x.flatten(1)).sum().item()


if __name__ == "__main__":
    main()
