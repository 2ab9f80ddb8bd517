"""Measures a decoder's start-up and speed, beside eager, torch.compile and the machine's limits."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import add_cache, add_gate, in_turns, pass_gate, print_table, seconds_per_call

import aotc
from aotc.bundle.manifest import read_program
from aotc.bundle.source import open_model
from cache_store import Store


class Contender:
    """A process of contender.py."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.loaded_bytes: Any = None
        command = [sys.executable, str(Path(__file__).with_name("contender.py")), json.dumps(job)]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def generate(self, batch: int, length: int, count: int, profiled: bool = False) -> Any:
        """The seconds that one call of generate takes, or its profile."""
        print(json.dumps([batch, length, count, profiled]), file=self._process.stdin, flush=True)
        if self.loaded_bytes is None:
            self.loaded_bytes = self._answer()
        return self._answer()

    def _answer(self) -> Any:
        for line in self._process.stdout:
            if line.startswith("="):
                return json.loads(line[1:])
        raise SystemExit("a contender stopped")

    def close(self) -> None:
        self._process.communicate()


def bandwidth(device: str) -> float:
    """Bytes a second that a sum reads from 1 GiB, at best."""
    data = torch.rand(1 << 28, device=device)
    return data.nbytes / min(seconds_per_call(lambda: data.sum().item(), 3) for _ in range(5))


def bytes_per_token(manifest: Any, cache: Path) -> int:
    """The weights that a step reads: all of them, less an embedding that is not also the output head."""
    weights = read_program(Store(cache), manifest, 0, "backbone").weights.values()
    lookups = [w for w in weights if "embed_tokens" in w.name and "lm_head.weight" not in w.sources]
    return sum(
        math.prod(w.type.shape) * getattr(torch, w.type.dtype).itemsize for w in weights if w not in lookups
    )


def time_to_first_token(job: dict[str, Any]) -> float:
    # torch.compile's first compiled token is its second.
    started, contender = time.perf_counter(), Contender(job)
    contender.generate(1, 5, 2 if job["kind"] == "compile" else 1)
    seconds = time.perf_counter() - started
    contender.close()
    return seconds


def start_up(jobs: dict[str, Any], arguments: argparse.Namespace) -> None:
    checkpoint = [] if arguments.random else list(map(str, open_model(arguments.model).checkpoint()))
    jobs = jobs | {"floor": jobs["aotc"] | {"kind": "floor", "checkpoint": checkpoint}}
    cold = {
        f"{name}, cold": time_to_first_token(job) for name, job in jobs.items() if job["kind"] == "compile"
    }
    warm = in_turns({name: partial(time_to_first_token, job) for name, job in jobs.items()}, arguments.rounds)
    rows = [(name, f"{s:.2f}", f"{s / warm['aotc']:.2f}") for name, s in (warm | cold).items()]
    print_table("Process start to first token", ("", "seconds", "times aotc's"), rows)


def speed(jobs: dict[str, Any], arguments: argparse.Namespace, size: int) -> None:
    contenders = {name: Contender(job) for name, job in jobs.items()}
    shape = (arguments.batch, arguments.prompt, arguments.new)

    def warm(name: str) -> None:
        # A static cache is compiled for its length, so torch.compile must see the whole call, twice.
        for _ in range(2):
            contenders[name].generate(*shape[:2], 4 if name == "eager" else shape[2])

    with ThreadPoolExecutor(len(jobs) if arguments.device == "cuda" else 1) as pool:
        list(pool.map(warm, contenders))
    pass_gate(arguments.wait_for)
    seconds = in_turns(
        {name: partial(c.generate, *shape) for name, c in contenders.items()}, arguments.rounds
    )
    limit = bandwidth(arguments.device)
    rows = [
        (
            name,
            f"{shape[0] * shape[2] / s:.1f}",
            f"{s / seconds['aotc']:.2f}",
            f"{size * shape[2] / s / limit:.0%}",
            f"{contenders[name].loaded_bytes / 1e9:.2f}",
        )
        for name, s in seconds.items()
    ]
    title = f"{arguments.model}: batch {shape[0]}, {shape[1]} tokens in and {shape[2]} out"
    header = ("", "tok/s", "aotc's speed-up", f"share of {limit / 1e9:.0f} GB/s", "GB when loaded")
    print_table(title, header, rows)
    for text in arguments.also:
        batch, length, count = map(int, text.split(","))
        best = min(contenders["aotc"].generate(batch, length, count) for _ in range(2))
        print(
            f"aotc, {text}: {best * 1e3:.1f} ms, {batch * (length + count) / best:.0f} tok/s in and out",
            flush=True,
        )
    if arguments.profile:
        kernels = contenders["aotc"].generate(*shape[:2], 64, profiled=True)
        print_table("aotc's kernels, for each of 64 new tokens", ("", "launches", "µs"), kernels)
    for contender in contenders.values():
        contender.close()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "start-up"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument(
        "--other", action="append", default=[], metavar="DIR", help="also run this cache's bundle"
    )
    parser.add_argument("--peers", default="eager,compile", help="any of eager, compile and max-autotune")
    parser.add_argument("-O", dest="level", type=int, default=2)
    parser.add_argument("--batch-sizes")
    parser.add_argument("--quantize")
    for name, default in {"batch": 1, "prompt": 128, "new": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--also", action="append", default=[], metavar="BATCH,IN,OUT", help="time aotc on this"
    )
    parser.add_argument("--kv-cache-bytes", type=int)
    parser.add_argument("--profile", action="store_true", help="list aotc's GPU kernels")
    add_cache(parser)
    add_gate(parser)
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        cache = arguments.cache_dir or Path(scratch, "cache")
        target = arguments.build_for or arguments.device
        choices = {
            "target": target,
            "quantize": arguments.quantize,
            "level": arguments.level,
            "batch_sizes": arguments.batch_sizes,
        }
        built = aotc.build(arguments.model, cache_dir=cache, **choices)
        print(f"built in {built.seconds:.1f} s: {built.compiled} compiled, {built.reused} reused", flush=True)
        if arguments.build_for:
            return
        manifest: Any = built.builds[0].outcome.manifest
        base = {key: getattr(arguments, key) for key in ("model", "device", "random")}
        base |= {"dtype": manifest.recipe.dtype}
        load = {"kv_cache_bytes": arguments.kv_cache_bytes}
        jobs = {
            "aotc": base | {"kind": "aotc", "load": load | {"cache_dir": str(cache), "key": manifest.key}}
        }
        for other in arguments.other:
            small = {
                "cache_dir": other,
                "max_model_len": arguments.prompt + arguments.new,
                "kv_cache_bytes": 1 << 28,
            }
            jobs[f"aotc from {other}"] = base | {"kind": "aotc", "load": small}
        for peer in filter(None, arguments.peers.split(",")):
            usual = "reduce-overhead" if arguments.device == "cuda" else "default"
            mode = usual if peer == "compile" else peer
            jobs[peer] = base | {"kind": "eager" if peer == "eager" else "compile", "mode": mode}
        if arguments.what == "speed":
            speed(jobs, arguments, bytes_per_token(manifest, cache))
        else:
            start_up(jobs, arguments)


if __name__ == "__main__":
    main()
