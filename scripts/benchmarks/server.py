"""Measures `aotc serve`: its start beside `aotc run`, and its streams beside `generate` and llama-server.

    python scripts/benchmarks/server.py --model scripts/configs/llama-8b --random
    python scripts/benchmarks/server.py --gguf smollm2-f32.gguf

Make the second's file with llama.cpp's `convert_hf_to_gguf.py --outtype f32`. It needs `llama-server`
on PATH, built for the machine. aotc is then given the weights in float32 too.
"""

import argparse
import compileall
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import shutil
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from harness import add_cache, add_gate, pass_gate, print_table, run_aotc
from http_load import stream_all

AOTC = (sys.executable, "-m", "aotc")
CLIENTS_PER_PROCESS = 64
START_SECONDS = 600
SPAWN = multiprocessing.get_context("spawn")
_seeds = itertools.count()
# Times the answers to some prompts.
Seconds = Callable[[list[list[int]]], float]


def prompts(count: int, length: int) -> list[list[int]]:
    """Token ids that no earlier prompt starts with, so that no prefix is reused."""
    return [random.Random(next(_seeds)).choices(range(3, 250), k=length) for _ in range(count)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*command: object) -> Iterator[int]:
    """Starts a server, and gives its port once it is healthy."""
    port, deadline = free_port(), time.monotonic() + START_SECONDS
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            while True:
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"the server did not start:\n{log.read()}")
                time.sleep(0.02)
            yield port
        finally:
            process.terminate()
            process.wait()


def report_start_up(arguments: argparse.Namespace, flags: list[str]) -> None:
    def run() -> float:
        command = [*AOTC, "run", *flags, "--prompt", "Hello", "--max-new-tokens", "1", "--temperature", "0"]
        started = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.read(1), "aotc run failed"
            return time.monotonic() - started

    def serve() -> float:
        started = time.monotonic()
        with running(*AOTC, "serve", *flags) as port:
            (streamed,) = stream_all(port, [{"prompt": "Hello", "max_tokens": 1, "temperature": 0}])
        return streamed.first - started

    ours, theirs = map(
        statistics.median, zip(*[(serve(), run()) for _ in range(arguments.rounds)], strict=True)
    )
    rows = [
        ("aotc run", f"{theirs:.2f}", ""),
        ("aotc serve, over HTTP", f"{ours:.2f}", f"{ours - theirs:+.2f}"),
    ]
    print_table("Process start to first token", ("", "seconds", "difference"), rows)


def rates(arguments: argparse.Namespace, contenders: dict[str, Seconds]) -> dict[str, list[float]]:
    """The median of new tokens a second for each number of clients, in turns, after a round that warms up."""
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for count in arguments.clients:
        rounds = [
            {name: seconds(prompts(count, arguments.prompt)) for name, seconds in contenders.items()}
            for _ in range(arguments.rounds + 1)
        ]
        for name in contenders:
            times = [each[name] for each in rounds[1:]]
            found[name].append(count * arguments.new / statistics.median(times))
            print(f"{name}, {count}: {' '.join(f'{t:.3f}' for t in times)} s", file=sys.stderr, flush=True)
    return found


def generate_rates(arguments: argparse.Namespace, load: dict[str, object]) -> dict[str, list[float]]:
    import aotc

    # The server's default, so that neither has a larger store.
    is_sized = arguments.device == "cpu" or arguments.kv_cache_bytes
    model = aotc.load(**load, **({} if is_sized else {"kv_cache_fraction": 0.9}))

    def seconds(rows: list[list[int]]) -> float:
        started = time.monotonic()
        model.generate(rows, arguments.new, temperature=0, ignore_eos=True)
        return time.monotonic() - started

    return rates(arguments, {"generate": seconds})


def http_rates(arguments: argparse.Namespace, commands: dict[str, list[object]]) -> dict[str, list[float]]:
    processes = -(-max(arguments.clients) // CLIENTS_PER_PROCESS)
    with contextlib.ExitStack() as servers, ProcessPoolExecutor(processes, SPAWN) as pool:

        def seconds(port: int, rows: list[list[int]]) -> float:
            options = {"max_tokens": arguments.new, "temperature": 0, "ignore_eos": True}
            bodies, at = [{"prompt": row, **options} for row in rows], time.monotonic() + 0.1
            shares = [pool.submit(stream_all, port, bodies[each::processes], at) for each in range(processes)]
            streams = [streamed for share in shares for streamed in share.result()]
            assert {streamed.tokens for streamed in streams} == {arguments.new}
            return max(each.ended for each in streams) - min(each.started for each in streams)

        ports = {name: servers.enter_context(running(*command)) for name, command in commands.items()}
        return rates(arguments, {name: partial(seconds, port) for name, port in ports.items()})


def report_streams(arguments: argparse.Namespace, load: dict[str, object], flags: list[str]) -> None:
    # In a process of its own, which gives the device back when it ends.
    with ProcessPoolExecutor(1, SPAWN) as pool:
        found = pool.submit(generate_rates, arguments, load).result()
    commands: dict[str, list[object]] = {"aotc serve": [*AOTC, "serve", *flags]}
    if arguments.gguf:
        slots = max(arguments.clients)
        sizes = ["-np", slots, "-c", slots * (arguments.prompt + arguments.new + 256)]
        threads = ["-t", os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))]
        for flash in ("on", "off"):
            command = ["llama-server", "-m", arguments.gguf, "-fa", flash, *sizes, *threads]
            commands[f"llama-server -fa {flash}"] = command
    found |= http_rates(arguments, commands)
    rows = [
        (count, name, f"{each[at]:.1f}", f"{each[at] / found['generate'][at]:.1%}")
        for at, count in enumerate(arguments.clients)
        for name, each in found.items()
    ]
    title = f"Streams of {arguments.new} new tokens, after prompts of {arguments.prompt}"
    print_table(title, ("clients", "", "tok/s", "of generate's"), rows)


def with_tokenizer(config: Path, folder: Path) -> Path:
    """A copy of a lone config, with a byte-level tokenizer in which every id is a byte or a short word."""
    import tokenizers

    folder.mkdir()
    shutil.copy(config, folder)
    size, bytes_ = json.loads(config.read_text())["vocab_size"], tokenizers.pre_tokenizers.ByteLevel
    words = (f"Ġ{''.join(letters)}" for letters in itertools.product(string.ascii_lowercase, repeat=4))
    names = itertools.islice(itertools.chain(sorted(bytes_.alphabet()), words), size)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_(), tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return folder


def save_in_float32(model: str, folder: Path) -> None:
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32").save_pretrained(folder)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="start-up, streams; default: both")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if shutil.which("nvidia-smi") else "cpu")
    parser.add_argument("--random", action="store_true", help="use random weights")
    parser.add_argument("--gguf", type=Path, help="also run llama-server on this file")
    parser.add_argument("-O", dest="level", type=int, default=2)
    parser.add_argument("--batch-sizes")
    parser.add_argument("--kv-cache-bytes", type=int, help="for streams; default: the server's")
    parser.add_argument("--clients", type=int, action="append", help="default: 1, and 256 on a GPU or else 8")
    for name, default in {"prompt": 128, "new": 256, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    add_cache(parser)
    add_gate(parser)
    arguments = parser.parse_args()
    arguments.clients = arguments.clients or [1, 8 if arguments.device == "cpu" else 256]
    if unknown := {*arguments.sections} - {"start-up", "streams"}:
        parser.error(f"there is no section named {', '.join(sorted(unknown))}")
    return arguments


def main() -> None:
    import aotc
    import cache_store

    arguments = parse()
    # An installed package has its bytecode.
    for package in (aotc, cache_store):
        compileall.compile_dir(package.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        model, config = arguments.model, Path(arguments.model, "config.json")
        if config.exists() and not any(config.parent.glob("tokenizer*")):
            model = with_tokenizer(config, Path(scratch, "model"))
        load = {"model": str(model), "cache_dir": str(arguments.cache_dir or Path(scratch, "cache"))}
        load |= {"level": arguments.level} | (
            {"batch_sizes": arguments.batch_sizes} if arguments.batch_sizes else {}
        )

        def flags() -> list[str]:
            return [f"--{name.replace('_', '-')}={value}" for name, value in load.items()]

        run_aotc("build", *flags(), "--target", arguments.build_for or arguments.device)
        if arguments.build_for:
            return
        load["device"] = arguments.device
        if arguments.random:
            load["weights"] = "random"
        elif arguments.gguf:
            load["weights"] = str(Path(scratch, "float32", "model.safetensors"))
            with ProcessPoolExecutor(1, SPAWN) as pool:
                pool.submit(save_in_float32, arguments.model, Path(scratch, "float32")).result()
        pass_gate(arguments.wait_for)
        for section in arguments.sections or ("start-up", "streams"):
            if section == "start-up":
                report_start_up(arguments, flags())
            else:
                load |= {"kv_cache_bytes": arguments.kv_cache_bytes} if arguments.kv_cache_bytes else {}
                report_streams(arguments, load, flags())


if __name__ == "__main__":
    main()
