"""Measures a decoder beside its peers and the machine's limits. With no section named, it runs them all."""

import argparse
import compileall
import contextlib
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from harness import add_cache, add_gate, pass_gate, print_table, run_aotc
from llama_cpp import LlamaCpp
from scaling import report_scaling

import aotc
import cache_store
from aotc.bench.limits import Machine
from aotc.bench.race import PEERS, Contender, Job, Load, make_jobs, race, start_up, warmed
from aotc.bench.timing import in_turns
from aotc.bench.work import Work
from aotc.cache.manifest import read_program
from aotc.hf.files import open_model
from aotc.ir.plan import Program
from aotc.layers.table import footprints_of


@dataclass
class Run:
    """A built bundle, and what every section needs to measure it."""

    arguments: argparse.Namespace
    scratch: Path
    program: Program
    jobs: dict[str, Job]
    build_seconds: float | None  # if the build was cold

    @cached_property
    def copy(self) -> Path:
        """The checkpoint, saved again in the dtype that it runs in."""
        import transformers

        job, auto = self.jobs["aotc"], transformers.AutoModelForCausalLM
        transformers.logging.disable_progress_bar()
        if job["random"]:
            config = transformers.AutoConfig.from_pretrained(job["model"])
            with torch.device(job["device"]):
                model = auto.from_config(config, dtype=getattr(torch, job["dtype"]))
        else:
            model = auto.from_pretrained(job["model"], dtype=job["dtype"])
        model.save_pretrained(self.scratch / "checkpoint")
        return self.scratch / "checkpoint"

    @cached_property
    def job(self) -> Job:
        """aotc, reading as many bytes as its peers do. On a CPU it would leave 16-bit weights as they are."""
        job = self.jobs["aotc"]
        if job["random"] or job["device"] != "cpu":
            return job
        return job | {"load": job["load"] | {"weights": str(self.copy)}}

    @cached_property
    def work(self) -> Work:
        """With every weight in the dtype that it runs in."""
        job = self.jobs["aotc"]
        with aotc.load(job["model"], device=job["device"], weights="random", **job["load"]) as model:
            return Work(self.program, model.weight_types())

    @contextlib.contextmanager
    def alone(self) -> Iterator[Contender]:
        """aotc with no peers, warm."""
        with warmed({"aotc": self.job}, Load(1, 16, 40)) as contenders:
            yield contenders["aotc"]


def report_start_up(run: Run) -> None:
    jobs = run.jobs
    if run.arguments.random:
        jobs = {name: job | {"model": str(run.copy), "random": False} for name, job in jobs.items()}
    checkpoint = list(map(str, open_model(jobs["aotc"]["model"]).checkpoint()))
    cold = start_up({f"{name}, cold": job for name, job in jobs.items() if job["kind"] == "compile"}, 1)
    times = start_up({name: job for name, job in jobs.items() if name != "aotc"}, run.arguments.rounds)
    # These two differ by less than the noise of one start, so they get more rounds.
    close = {"aotc": jobs["aotc"], "floor": jobs["aotc"] | {"kind": "floor", "checkpoint": checkpoint}}
    times = start_up(close, 5 * run.arguments.rounds) | times | cold
    rows = [(name, f"{s:.2f}", f"{s / times['floor']:.2f}") for name, s in times.items()]
    print_table("Process start to first token", ("", "seconds", "times the floor"), rows)
    if run.build_seconds and "compile, cold" in cold:
        ratio = run.build_seconds / cold["compile, cold"]
        print(
            f"\nThe cold build took {run.build_seconds:.1f} s, {ratio:.2f} times torch.compile's cold start."
        )


def report_speed(run: Run) -> None:
    arguments, jobs = run.arguments, run.jobs | {"aotc": run.job}
    if run.job is not run.jobs["aotc"]:
        jobs["aotc, on the checkpoint as published"] = run.jobs["aotc"]
    for other in arguments.other:
        small = {"cache_dir": other, "max_model_len": arguments.prompt + arguments.new}
        jobs[f"aotc from {other}"] = run.job | {"load": small | {"kv_cache_bytes": 1 << 28}}
    for batch in arguments.batch or [1, 8]:
        load = Load(batch, arguments.prompt, arguments.new)
        step_bytes = run.work.step_bytes(batch, load.prompt + load.new // 2)
        with warmed(jobs, load) as contenders:
            rivals: dict[str, Any] = dict(contenders)
            if "llama.cpp" in arguments.peers:
                rivals["llama.cpp"] = LlamaCpp(run.copy, load, arguments.quantize)
            pass_gate(arguments.wait_for)
            _print_race(run, rivals, load, step_bytes)
            if arguments.profile:
                kernels = contenders["aotc"].profile(Load(batch, load.prompt, 64))
                print_table("aotc's kernels, for each of 64 new tokens", ("", "launches", "µs"), kernels)


def _print_race(run: Run, rivals: dict[str, Any], load: Load, step_bytes: float) -> None:
    # Bandwidth is measured in each round too, since on a shared machine it changes by the minute.
    machine = Machine(run.arguments.device, run.job["dtype"])
    rounds = [(machine.bandwidth(), race(rivals, load, 1)) for _ in range(run.arguments.rounds)]
    limit = statistics.median(each for each, _ in rounds)
    rates = {name: statistics.median(each[name] for _, each in rounds) for name in rivals}
    share = step_bytes / load.batch / limit
    rows = [
        (
            name,
            f"{rate:.1f}",
            f"{rates['aotc'] / rate:.2f}",
            "" if "published" in name else f"{rate * share:.0%}",
        )
        for name, rate in rates.items()
    ]
    print_table(f"Decode: {load}", ("", "tok/s", "aotc's speed-up", f"share of {limit / 1e9:.1f} GB/s"), rows)


def report_throughput(run: Run) -> None:
    load = Load(run.arguments.requests or (1000 if run.job["device"] == "cuda" else 32), 256, 256)
    with run.alone() as contender:
        seconds = min(contender.generate(load) for _ in range(2))
    rate = load.batch * (load.prompt + load.new) / seconds
    print_table(f"Throughput: {load}", ("seconds", "tok/s, in and out"), [(f"{seconds:.1f}", f"{rate:.0f}")])


def report_prefix(run: Run) -> None:
    """Every call has a prefix that no earlier call had, so only its own prompts share it."""
    on_gpu = run.job["device"] == "cuda"
    loads = [Load(64, 2112, 32, 2048)] if on_gpu else [Load(8, 528, 1, 512), Load(8, 528, 32, 512)]
    rows = []
    with run.alone() as contender:
        for load in loads:
            first = contender.generate(load)
            calls = {"shared": load, "apart": replace(load, shared=0)}
            timed = {name: partial(contender.generate, each) for name, each in calls.items()}
            shared, apart = in_turns(timed, run.arguments.rounds).values()
            figures = [f"{each:.2f}" for each in (first, shared, apart, shared / apart)]
            rows.append((load.batch, f"{load.shared} of {load.prompt}", load.new, *figures))
    header = (
        "prompts",
        "tokens shared",
        "new",
        "first call, s",
        "later calls, s",
        "sharing none, s",
        "ratio",
    )
    print_table("Prompts that share a prefix", header, rows)


def report_memory(run: Run) -> None:
    load = Load(1, run.arguments.prompt, run.arguments.new)
    token_bytes = sum(each.token_bytes for each in footprints_of(run.program.spec.layers))
    kv_bytes = token_bytes * (load.prompt + load.new)
    jobs = {
        "aotc": run.job | {"load": run.job["load"] | {"kv_cache_bytes": kv_bytes}},
        "floor": run.job | {"kind": "floor", "checkpoint": []},
    }
    with warmed(jobs, load) as contenders:
        used = contenders["aotc"].used_bytes - contenders["floor"].used_bytes
    distinct = {frozenset(w.tied) or w.name: w.type for w in run.program.weights.values()}.values()
    weights = sum(math.prod(each.shape) * getattr(torch, each.dtype).itemsize for each in distinct)
    figures = [f"{size / 1e6:.0f}" for size in (used, weights, kv_bytes)]
    header = ("MB above torch's own", "weights", "KV store", "ratio")
    print_table("Memory when warm", header, [(*figures, f"{used / (weights + kv_bytes):.2f}")])


SECTIONS: dict[str, Callable[[Run], None]] = {
    "start-up": report_start_up,
    "speed": report_speed,
    "throughput": report_throughput,
    "prefix": report_prefix,
    "memory": report_memory,
    "scaling": lambda run: report_scaling(run.jobs["aotc"], run.scratch),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--other", action="append", default=[], metavar="DIR", help="also race this cache")
    parser.add_argument("--peers", default="eager,compile", help=f"any of {', '.join(PEERS)} and llama.cpp")
    parser.add_argument("-O", dest="level", type=int, default=2)
    parser.add_argument("--batch-sizes")
    parser.add_argument("--quantize")
    parser.add_argument("--batch", type=int, action="append", help="for speed; default: 1 and 8")
    for name, default in {"prompt": 128, "new": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--requests", type=int, help="for throughput; default: 1,000 on a GPU and 32 on a CPU"
    )
    parser.add_argument("--kv-cache-bytes", type=int)
    parser.add_argument("--profile", action="store_true", help="list aotc's GPU kernels")
    add_cache(parser)
    add_gate(parser)
    arguments = parser.parse_args()
    arguments.peers = list(filter(None, arguments.peers.split(",")))
    if unknown := {*arguments.sections} - {*SECTIONS} | {*arguments.peers} - {*PEERS, "llama.cpp"}:
        parser.error(f"there is no section or peer named {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    arguments = parse()
    # An installed package has its bytecode, as the peers do.
    for package in (aotc, cache_store):
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.cache_dir or "start-up" in (arguments.sections or SECTIONS):
            # Both compilers keep headers there, so a cold start is cold for both.
            os.environ |= {"TMPDIR": scratch, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor"}
        store = cache_store.Store(arguments.cache_dir or Path(scratch, "cache"))
        options = {"batch_sizes": arguments.batch_sizes, "quantize": arguments.quantize}
        options = {name: value for name, value in options.items() if value}
        options |= {"model": arguments.model, "target": arguments.build_for or arguments.device}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        seconds, peak = run_aotc("build", f"-O{arguments.level}", "--cache-dir", store.root, *flags)
        print(f"built in {seconds:.1f} s; the largest process peaked at {peak / 1e6:.0f} MB", flush=True)
        if arguments.build_for:
            return
        built = aotc.build(cache_dir=store.root, level=arguments.level, **options)
        manifest: Any = built.builds[0].outcome.manifest
        peers = [peer for peer in arguments.peers if peer in PEERS]
        jobs = make_jobs(arguments.model, store, manifest, peers, arguments.random)
        jobs["aotc"]["load"]["kv_cache_bytes"] = arguments.kv_cache_bytes
        program = read_program(store, manifest, 0, "backbone")
        run = Run(arguments, Path(scratch), program, jobs, None if arguments.cache_dir else seconds)
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](run)


if __name__ == "__main__":
    main()
