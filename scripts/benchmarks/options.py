"""Measures decoding under each option of a request, and through `astream`, beside plain greedy decoding."""

import argparse
import asyncio
import random
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import add_cache, add_gate, pass_gate, print_table

import aotc
from aotc.bench.timing import in_turns

_RIVER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "length": {"type": "integer", "minimum": 0, "maximum": 7000},
        "sea": {"enum": ["Atlantic", "Pacific", "Mediterranean"]},
    },
    "required": ["name", "length", "sea"],
    "additionalProperties": False,
}
# No answer is long enough to complete the schema, or holds the stop string, so all rows make as many tokens.
OPTIONS: dict[str, dict[str, Any]] = {
    "free": {},
    "json_schema": {"json_schema": {"type": "array", "items": _RIVER, "minItems": 1000}},
    "top_p=0.9": {"temperature": 1.0, "top_p": 0.9},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "logprobs=5": {"logprobs": 5},
    "stop": {"stop": "\0\0\0"},
    "astream": {},
}


def generate(model: Any, prompts: list[list[int]], options: dict[str, Any]) -> int:
    return sum(len(answer.token_ids) for answer in model.generate(prompts, **options))


def astream(model: Any, runner: asyncio.Runner, prompts: list[list[int]], options: dict[str, Any]) -> int:
    async def read(prompt: list[int]) -> int:
        return sum([len(part.token_ids) async for part in model.astream(prompt, **options)])

    async def read_all() -> int:
        return sum(await asyncio.gather(*map(read, prompts)))

    return runner.run(read_all())


def report(model: Any, runner: asyncio.Runner, batch: int, new: int, rounds: int) -> None:
    plain = {"temperature": 0, "ignore_eos": True, "details": True}
    draw = random.Random(batch)

    def rate(name: str, count: int) -> float:
        prompts = [draw.choices(range(100, 300), k=4) for _ in range(batch)]
        options = plain | {"max_new_tokens": count} | OPTIONS[name]
        started = time.perf_counter()
        made = (
            astream(model, runner, prompts, options)
            if name == "astream"
            else generate(model, prompts, options)
        )
        return made / (time.perf_counter() - started)

    # A size of prompt is captured when it comes a second time.
    for name in [*OPTIONS, *OPTIONS]:
        rate(name, 3)
    rates = in_turns({name: partial(rate, name, new) for name in OPTIONS}, rounds)
    rows = [(name, f"{each:.1f}", f"{each / rates['free']:.0%}") for name, each in rates.items()]
    print_table(f"{batch} requests of {new} new tokens", ("", "tok/s", "share of the free rate"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--tokenizer", type=Path, metavar="DIR", help="use random weights, and this tokenizer for a config"
    )
    parser.add_argument("--batch", type=int, action="append", help="default: 1 and 8")
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kv-cache-bytes", type=int)
    add_cache(parser)
    add_gate(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, asyncio.Runner() as runner:
        name, cache = arguments.model, arguments.cache_dir or Path(scratch, "cache")
        if arguments.tokenizer:
            name = shutil.copytree(arguments.tokenizer, Path(scratch, "model"))
            shutil.copy(Path(arguments.model, "config.json"), name)
        target = arguments.build_for or arguments.device
        build = partial(aotc.build, name, cache_dir=cache, target=target, batch_sizes=[1])
        if arguments.build_for:
            build()
            return
        options = {"device": arguments.device, "kv_cache_bytes": arguments.kv_cache_bytes}
        options["weights"] = "random" if arguments.tokenizer else None
        try:
            model = aotc.load(name, cache_dir=cache, **options)
        except aotc.CacheMiss:
            build()
            model = aotc.load(name, cache_dir=cache, **options)
        model.generate([100], 1, **OPTIONS["json_schema"])  # Reads the tokenizer and indexes its vocabulary.
        pass_gate(arguments.wait_for)
        for batch in arguments.batch or [1, 8]:
            report(model, runner, batch, arguments.new, arguments.rounds)


if __name__ == "__main__":
    main()
