"""Measures a decoder's start-up and speed, beside its peers and the machine's limits."""

import argparse
import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from harness import add_cache, add_gate, pass_gate, print_table

import aotc
from aotc.bench.race import Job, Load, make_jobs, race, start_up, warmed
from aotc.bench.timing import seconds_per_call
from aotc.bundle.manifest import read_program
from aotc.bundle.source import open_model
from cache_store import Store


def bandwidth(data: torch.Tensor) -> float:
    """Bytes a second that a sum reads, at best."""
    return data.nbytes / min(seconds_per_call(lambda: data.sum().item(), 3) for _ in range(5))


def bytes_per_step(store: Store, manifest: Any) -> int:
    """The checkpoint's weights that a step reads: all, less an embedding that is not also the output head."""
    weights = read_program(store, manifest, 0, "backbone").weights.values()
    read = [w for w in weights if "embed_tokens" not in w.name or "lm_head.weight" in w.sources]
    return sum(math.prod(w.type.shape) * getattr(torch, w.type.dtype).itemsize for w in read)


def report_start_up(jobs: dict[str, Job], arguments: argparse.Namespace) -> None:
    checkpoint = [] if arguments.random else list(map(str, open_model(arguments.model).checkpoint()))
    cold = start_up({f"{name}, cold": job for name, job in jobs.items() if job["kind"] == "compile"}, 1)
    floor = jobs["aotc"] | {"kind": "floor", "checkpoint": checkpoint}
    warm = start_up(jobs | {"floor": floor}, arguments.rounds)
    rows = [(name, f"{s:.2f}", f"{s / warm['aotc']:.2f}") for name, s in (warm | cold).items()]
    print_table("Process start to first token", ("", "seconds", "times aotc's"), rows)


def report_speed(jobs: dict[str, Job], arguments: argparse.Namespace, size: int) -> None:
    load = Load(arguments.batch, arguments.prompt, arguments.new)
    with warmed(jobs, load) as contenders:
        pass_gate(arguments.wait_for)
        # Bandwidth is measured in each round too, since on a shared machine it changes by the minute.
        data = torch.rand(1 << 28, device=arguments.device)
        rounds = [(bandwidth(data), race(contenders, load, 1)) for _ in range(arguments.rounds)]
        limit = statistics.median(each for each, _ in rounds)
        rates = {name: statistics.median(each[name] for _, each in rounds) for name in contenders}
        rows = [
            (
                name,
                f"{rate:.1f}",
                f"{rates['aotc'] / rate:.2f}",
                f"{size * rate / load.batch / limit:.0%}",
                f"{contenders[name].loaded_bytes / 1e9:.2f}",
            )
            for name, rate in rates.items()
        ]
        header = ("", "tok/s", "aotc's speed-up", f"share of {limit / 1e9:.0f} GB/s", "GB when loaded")
        print_table(f"{arguments.model}: {load}", header, rows)
        for other in [Load(*map(int, text.split(","))) for text in arguments.also]:
            best = min(contenders["aotc"].generate(other) for _ in range(2))
            rate = other.batch * (other.prompt + other.new) / best
            print(f"aotc, {other}: {best * 1e3:.1f} ms, {rate:.0f} tok/s in and out", flush=True)
        if arguments.profile:
            kernels = contenders["aotc"].generate(Load(load.batch, load.prompt, 64), profiled=True)
            print_table("aotc's kernels, for each of 64 new tokens", ("", "launches", "µs"), kernels)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "start-up"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--other", action="append", default=[], metavar="DIR", help="also run this cache")
    parser.add_argument("--peers", default="eager,compile", help="any of eager, compile and max-autotune")
    parser.add_argument("-O", dest="level", type=int, default=2)
    parser.add_argument("--batch-sizes")
    parser.add_argument("--quantize")
    for name, default in {"batch": 1, "prompt": 128, "new": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--also", action="append", default=[], metavar="BATCH,IN,OUT", help="time aotc on it")
    parser.add_argument("--kv-cache-bytes", type=int)
    parser.add_argument("--profile", action="store_true", help="list aotc's GPU kernels")
    add_cache(parser)
    add_gate(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        store = Store(arguments.cache_dir or Path(scratch, "cache"))
        choices = {name: getattr(arguments, name) for name in ("level", "batch_sizes", "quantize")}
        target = arguments.build_for or arguments.device
        built = aotc.build(arguments.model, cache_dir=store.root, target=target, **choices)
        print(f"built in {built.seconds:.1f} s: {built.compiled} compiled, {built.reused} reused", flush=True)
        if arguments.build_for:
            return
        manifest: Any = built.builds[0].outcome.manifest
        peers = filter(None, arguments.peers.split(","))
        jobs = make_jobs(arguments.model, store, manifest, peers, arguments.random)
        jobs["aotc"]["load"]["kv_cache_bytes"] = arguments.kv_cache_bytes
        for other in arguments.other:
            small = {"cache_dir": other, "max_model_len": arguments.prompt + arguments.new}
            jobs[f"aotc from {other}"] = jobs["aotc"] | {"load": small | {"kv_cache_bytes": 1 << 28}}
        if arguments.what == "speed":
            report_speed(jobs, arguments, bytes_per_step(store, manifest))
        else:
            report_start_up(jobs, arguments)


if __name__ == "__main__":
    main()
