"""Times transformers' own `generate` on an attached model with random weights, beside eager.

A token's time is the difference between a long and a short answer, over the difference of their lengths.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from harness import add_gate, pass_gate, print_table

import aotc
from aotc.bench.timing import in_turns

SHORT, LONG = 8, 72


def generate(model: Any, ids: torch.Tensor, count: int, **options: object) -> Any:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths, **options)


def seconds(run: Callable[[int], torch.Tensor], count: int) -> float:
    started = time.perf_counter()
    run(count).tolist()
    return time.perf_counter() - started


def contenders(arguments: argparse.Namespace, cache: Path | str) -> dict[str, Callable[[int], torch.Tensor]]:
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    with torch.device(arguments.device):
        eager = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (arguments.batch, arguments.prompt))
    model, started = copy.deepcopy(eager), time.perf_counter()
    aotc.build(model, {"input_ids": ids}, cache_dir=cache)
    print(f"The build took {time.perf_counter() - started:.0f} s.", flush=True)
    aotc.attach(model, cache_dir=cache)
    # Random weights give near ties, so both models are made to choose the same token.
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [5], "return_dict_in_generate": True}
    logits = [torch.stack(generate(m, ids, 2, output_logits=True, **forced).logits) for m in (model, eager)]
    distance = (logits[0] - logits[1]).norm() / logits[1].norm()
    print(f"The logits' relative distance from eager's is {distance:.4f}.", flush=True)
    if not distance < 0.05:
        raise SystemExit("the attached model is wrong")
    runs = {"aotc": partial(generate, model, ids), "eager": partial(generate, eager, ids)}
    if arguments.torch_compile:
        # With a static cache, transformers compiles the steps after the prompt, with `reduce-overhead`.
        runs["torch.compile"] = partial(generate, copy.deepcopy(eager), ids, cache_implementation="static")
    for name, run in runs.items():
        print(f"The first answer of {name} took {seconds(run, LONG):.1f} s.", flush=True)
        run(SHORT)
    if fallbacks := aotc.stats(model)["fallbacks"]:
        raise SystemExit(f"calls ran eagerly: {fallbacks}")
    return runs


def report(runs: dict[str, Callable[[int], torch.Tensor]], title: str, repeats: int) -> None:
    long, short = (
        in_turns({name: partial(seconds, run, count) for name, run in runs.items()}, repeats)
        for count in (LONG, SHORT)
    )
    token = {name: (long[name] - short[name]) / (LONG - SHORT) for name in runs}
    rows = [
        (name, f"{token[name] * 1e3:.2f}", f"{long[name] * 1e3:.0f}", f"{long[name] / long['eager']:.2f}")
        for name in runs
    ]
    print_table(title, ("", "ms a token", f"ms for {LONG} tokens", "over eager's"), rows)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Path(__file__).parents[1] / "configs/llama-1b")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--torch-compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--cache-dir", type=Path, help="build here, and not in a new folder")
    add_gate(parser)
    arguments = parser.parse_args()
    if arguments.torch_compile and arguments.device == "cpu":
        parser.error("--torch-compile needs a GPU, since generate compiles nothing on a CPU")
    return arguments


def main() -> None:
    arguments = parse()
    with tempfile.TemporaryDirectory() as scratch:
        runs = contenders(arguments, arguments.cache_dir or scratch)
        pass_gate(arguments.wait_for)
        report(runs, f"{Path(arguments.model).name}, batch {arguments.batch}", arguments.repeats)


if __name__ == "__main__":
    main()
