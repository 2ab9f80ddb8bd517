"""Times calls of an attached module beside eager and torch.compile."""

import argparse
import copy
import tempfile
from functools import partial
from typing import Any

import torch
from harness import add_cache, add_gate, pass_gate, print_table
from torch import nn

import aotc
from aotc.bench.timing import in_turns, seconds_per_call

BATCH = 8


class DeepMLP(nn.Module):
    """32 layers of width 512, with one value read on the host in the middle."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                *[nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU()) for _ in range(16)]
            )
            for _ in range(2)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        return self.second(x / (x.abs().max().item() + 1))


def contenders(module: nn.Module, x: torch.Tensor, cache: Any) -> dict[str, Any]:
    models = {
        "aotc": aotc.attach(copy.deepcopy(module), cache_dir=cache),
        "eager": module,
        "torch.compile": torch.compile(copy.deepcopy(module), mode="reduce-overhead" if x.is_cuda else None),
    }
    for model in models.values():
        for _ in range(5):
            torch.testing.assert_close(model(x), module(x), atol=1e-3, rtol=1e-3)
    return {name: partial(model, x) for name, model in models.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add_cache(parser)
    add_gate(parser)
    arguments = parser.parse_args()
    target = arguments.build_for or arguments.device
    device = "cuda" if target.startswith("sm_") else arguments.device
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    cases = {"A tiny module": (nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), 8, 2000)}
    if device == "cuda":
        cases["A deep MLP with one .item()"] = (DeepMLP(), 512, 200)
    ready = {}
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache_dir or scratch
        for title, (module, width, count) in cases.items():
            x = torch.randn(BATCH, width)
            aotc.build(module.eval(), (x,), batch_sizes=[BATCH], target=target, cache_dir=cache)
            if not arguments.build_for:
                ready[title] = contenders(module.to(device), x.to(device), cache), count
    pass_gate(arguments.wait_for)
    for title, (calls, count) in ready.items():
        seconds = in_turns(
            {name: partial(seconds_per_call, call, count, wait) for name, call in calls.items()}, 7
        )
        rows = [(name, f"{s * 1e6:.1f}", f"{s / seconds['aotc']:.2f}") for name, s in seconds.items()]
        print_table(f"{title}, batch {BATCH}, on {device}", ("", "µs a call", "times aotc's"), rows)


if __name__ == "__main__":
    main()
