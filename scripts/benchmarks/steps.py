"""Measures a decoder's steps and prompts through `generate`, on random weights, with no peers.

A step takes the difference between 88 and 24 new tokens, over 64. Each time is the least of its rounds.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from harness import QUANTIZED, add_cache, add_gate, pass_gate, print_table, save_config
from limits import Matmuls, bandwidth, bytes_per_step

import aotc
import cache_store
from aotc.cache.manifest import read_program
from aotc.ir.plan import Program
from aotc.layers.table import footprints_of

_FEW, _MANY = 24, 88


def seconds(model: Any, batch: int, prompt: int, new: int, rounds: int) -> float:
    """The time of one call, whose prompts all differ."""
    times = []
    for _ in range(rounds):
        prompts = [random.choices(range(model.vocab_size), k=prompt) for _ in range(batch)]
        started = time.perf_counter()
        model.generate(prompts, new, temperature=0, ignore_eos=True)
        times.append(time.perf_counter() - started)
    return min(times)


def memory_per_step(program: Program, length: int) -> int:
    """The bytes of one sequence that a step moves: the keys in reach, and each state in and out."""
    return sum(
        each.token_bytes * (length - each.reach.first(length - 1)) + 2 * each.sequence_bytes
        for each in footprints_of(program.spec.layers)
    )


def report_steps(model: Any, program: Program, arguments: argparse.Namespace) -> None:
    rate = bandwidth(torch.rand(1 << 28, device=arguments.device)) if arguments.limits else None
    rows = []
    for batch, context in [(b, 128) for b in arguments.batch] + [(1, c) for c in arguments.context]:
        seconds(model, batch, context, 4, 1)
        few, many = (seconds(model, batch, context, new, arguments.rounds) for new in (_FEW, _MANY))
        step = (many - few) / (_MANY - _FEW)
        moved = bytes_per_step(program) + batch * memory_per_step(program, context + (_FEW + _MANY) // 2)
        share = f"{moved / rate / step:.0%} of {rate / 1e12:.2f} TB/s" if rate else ""
        rows.append((batch, context, f"{step * 1e3:.2f}", f"{batch / step:.0f}", share))
    print_table("Decode", ("batch", "context", "ms a step", "tok/s", "share of the limit"), rows)


def report_prompts(times: dict[int, float], matmuls: Matmuls | None) -> None:
    rows = [
        (tokens, f"{taken * 1e3:.1f}", f"{taken / matmuls.seconds(tokens):.2f}" if matmuls else "")
        for tokens, taken in times.items()
    ]
    print_table("Prefill", ("tokens", "ms", "times its matmuls alone"), rows)


def report_kernels(model: Any, batch: int, prompt: int, new: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(model, batch, prompt, new, 1)
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)[:10]
    rows = [(e.key[:70], f"{e.count / new:.1f}", f"{e.device_time_total / new:.0f}") for e in events]
    print_table(f"Kernels for each of {new} new tokens, {batch} x {prompt} in", ("", "launches", "µs"), rows)


def parse() -> argparse.Namespace:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",") if part]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name in ("quantize", "batch-sizes", "task", "dtype"):
        parser.add_argument(f"--{name}", help="as for aotc build")
    parser.add_argument("--stored-as", choices=QUANTIZED, help="as if it were published in this format")
    parser.add_argument("-j", dest="jobs", type=int, help="as for aotc build")
    parser.add_argument("--batch", type=numbers, default=[1, 8], help="batches to time, such as 1,8")
    parser.add_argument("--context", type=numbers, default=[], help="also time batch 1 after these prompts")
    parser.add_argument("--prefill", type=numbers, default=[], help="lengths of prompts to time")
    parser.add_argument("--requests", type=int, help="time this many of 256 tokens in and 256 out")
    parser.add_argument("--limits", action="store_true", help="for a dense model that is not quantized")
    parser.add_argument("--profile", type=numbers, action="append", default=[], metavar="BATCH,IN,OUT")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kv-cache-bytes", type=int)
    add_cache(parser)
    add_gate(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    names = ("quantize", "batch_sizes", "task", "dtype")
    options = {name: value for name in names if (value := getattr(arguments, name))}
    with tempfile.TemporaryDirectory() as scratch:
        options["cache_dir"] = arguments.cache_dir or Path(scratch, "cache")
        if arguments.stored_as:
            save_config(arguments.model, arguments.stored_as, Path(scratch))
            arguments.model = scratch
        aotc.build(
            arguments.model, target=arguments.build_for or arguments.device, jobs=arguments.jobs, **options
        )
        if arguments.build_for:
            return
        pass_gate(arguments.wait_for)
        started = time.perf_counter()
        options |= {"device": arguments.device, "kv_cache_bytes": arguments.kv_cache_bytes}
        with aotc.load(arguments.model, weights="random", **options) as model:
            held = f", in {torch.cuda.memory_allocated() / 1e9:.1f} GB" if model.device.type == "cuda" else ""
            print(f"loaded in {time.perf_counter() - started:.1f} s{held}", flush=True)
            program = read_program(cache_store.Store(options["cache_dir"]), model.manifest, 0, "backbone")
            report_steps(model, program, arguments)
            if count := arguments.requests:
                model.warmup()
                rate = count * 512 / seconds(model, count, 256, 256, 1)
                print_table(
                    f"{count} requests of 256 in and 256 out", ("tok/s, both counted",), [(f"{rate:.0f}",)]
                )
            times = {
                tokens: seconds(model, 1, tokens, 1, arguments.rounds + 1) for tokens in arguments.prefill
            }
            for load in arguments.profile:
                report_kernels(model, *load)
            dtype = model.manifest.recipe.dtype
        # The matmuls have weights of their own, for which the model has to make room.
        if times:
            report_prompts(times, Matmuls(program, arguments.device, dtype) if arguments.limits else None)


if __name__ == "__main__":
    main()
