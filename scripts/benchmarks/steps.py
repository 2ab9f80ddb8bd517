"""Measures a decoder's steps and prompts through `generate`, on random weights, with no peers.

It builds the model, and then times what `aotc bench --limits` does, at the sizes that you choose.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from harness import QUANTIZED, add_cache, add_gate, pass_gate, print_table, save_config

import aotc
import cache_store
from aotc.bench.limits import Machine
from aotc.bench.shares import HEADER, Shares


def report_kernels(shares: Shares, batch: int, prompt: int, new: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        shares.generate(shares.prompts(batch, prompt), new)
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
    parser.add_argument("--arrivals", type=numbers, default=[], help="batches that a prompt of 128 joins")
    parser.add_argument("--requests", type=int, help="time this many of 256 tokens in and 256 out")
    parser.add_argument("--top-p", action="store_true", help="also time each batch with top_p")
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
        built = aotc.build(
            arguments.model, target=arguments.build_for or arguments.device, jobs=arguments.jobs, **options
        )
        if arguments.build_for:
            return
        pass_gate(arguments.wait_for)
        machine = Machine(arguments.device, built.builds[0].recipe.dtype)
        before = torch.cuda.memory_allocated()
        started = time.perf_counter()
        options |= {"device": arguments.device, "kv_cache_bytes": arguments.kv_cache_bytes}
        with aotc.load(arguments.model, weights="random", **options) as model:
            held = f", in {size / 1e9:.1f} GB" if (size := torch.cuda.memory_allocated() - before) else ""
            print(f"loaded in {time.perf_counter() - started:.1f} s{held}", flush=True)
            shares = Shares(model, cache_store.Store(options["cache_dir"]), machine, arguments.rounds)
            rows = [row for batch in arguments.batch for row in shares.step(batch, 128, arguments.top_p)]
            rows += [row for tokens in arguments.context for row in shares.step(1, tokens)]
            rows += map(shares.prompt, arguments.prefill)
            rows += [shares.arrival(batch, 128) for batch in arguments.arrivals]
            print_table("Beside the limits", HEADER, [row.cells() for row in rows])
            if count := arguments.requests:
                model.warmup()
                rate = count * 512 / shares.generate(shares.prompts(count, 256), 256)
                print_table(
                    f"{count} requests of 256 in and 256 out", ("tok/s, both counted",), [(f"{rate:.0f}",)]
                )
            for load in arguments.profile:
                report_kernels(shares, *load)


if __name__ == "__main__":
    main()
