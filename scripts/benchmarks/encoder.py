"""Times a model of MiniLM's shape, with random weights, beside eager and torch.compile."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import add_cache, add_gate, pass_gate, print_table

import aotc
from aotc.bench.timing import in_turns, seconds_per_call

MODEL = Path(__file__).parents[1] / "configs" / "minilm"
BATCHES = (1, 32)
LENGTH = 128


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument(
        "--no-torch-compile", action="store_true", help="leave out the peer that compiles here"
    )
    add_cache(parser)
    add_gate(parser)
    return parser.parse_args()


def tokens(batch: int, device: str) -> dict[str, torch.Tensor]:
    """A tokenizer's output, in which each row after the first has more padding."""
    mask = (torch.arange(LENGTH) < LENGTH - 2 * torch.arange(batch)[:, None]).long()
    ids = torch.randint(1000, 30000, (batch, LENGTH)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def warm(models: dict[str, Any], inputs: dict[str, torch.Tensor]) -> dict[str, Callable[[], object]]:
    """A call of each model, after checking that it gives the eager result."""
    expected = models["eager"](**inputs).last_hidden_state.float()
    for name, model in models.items():
        for _ in range(4):
            error = (model(**inputs).last_hidden_state.float() - expected).norm() / expected.norm()
        assert error < 0.03, f"{name} is {error:.3f} from eager"
    return {name: partial(model, **inputs) for name, model in models.items()}


def measure(calls: dict[str, Callable[[], object]], count: int, wait: Callable[[], None]) -> dict[str, float]:
    return in_turns({name: partial(seconds_per_call, call, count, wait) for name, call in calls.items()}, 5)


def waiting(call: Callable[[], object], wait: Callable[[], None]) -> None:
    call()
    wait()


@torch.no_grad()
def main() -> None:
    arguments = parse()
    device, target = arguments.device, arguments.build_for or arguments.device
    dtype = arguments.dtype or ("bfloat16" if target.startswith(("cuda", "sm_")) else "float32")
    with tempfile.TemporaryDirectory() as scratch:
        cache = arguments.cache_dir or scratch
        (key,) = aotc.build(MODEL, target=target, dtype=dtype, batch_sizes=BATCHES, cache_dir=cache).keys
        if arguments.build_for:
            return
        torch.manual_seed(0)
        eager = transformers.BertModel(transformers.BertConfig.from_pretrained(MODEL))
        eager = eager.to(device, getattr(torch, dtype)).eval()
        models = {
            "aotc": aotc.load(MODEL, cache_dir=cache, key=key, weights=eager.state_dict()),
            "eager": eager,
        }
        models["aotc"].warmup()
    if not arguments.no_torch_compile:
        mode = "reduce-overhead" if device == "cuda" else None
        models["torch.compile"] = torch.compile(eager, mode=mode, dynamic=False)
    ready = {batch: warm(models, tokens(batch, device)) for batch in BATCHES}
    pass_gate(arguments.wait_for)

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    rows = []
    for batch, calls in ready.items():
        count = 50 if device == "cuda" else max(1, 10 // batch)
        ways = {"one at a time": {name: partial(waiting, call, wait) for name, call in calls.items()}}
        ways |= {"back to back": calls} if device == "cuda" else {}
        for way, timed in ways.items():
            seconds = measure(timed, count, wait)
            cells = [f"{each * 1e3:.3f} ({each / seconds['aotc']:.2f})" for each in seconds.values()]
            rows.append((batch, way, *cells))
    title = f"MiniLM, {LENGTH} tokens, {dtype} on {device}: ms a call (times aotc's)"
    print_table(title, ("batch", "calls", *models), rows)


if __name__ == "__main__":
    main()
