"""What the benchmarks share: timing in turns, a gate for a shared device, and tables."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


def add_cache(parser: argparse.ArgumentParser) -> None:
    """Adds the options with which one machine builds a benchmark's bundles and another runs them."""
    parser.add_argument("--cache-dir", type=Path, help="build here, and not in a new folder")
    parser.add_argument("--build-for", metavar="TARGET", help="only build, for this target, and exit")


def add_gate(parser: argparse.ArgumentParser) -> None:
    """Adds `--wait-for`, which lets several benchmarks prepare at once and then take a device in turn."""
    parser.add_argument(
        "--wait-for",
        type=Path,
        metavar="FILE",
        help="when warm, create FILE.ready, then time once FILE exists",
    )


def pass_gate(gate: Path | None) -> None:
    """Says that this benchmark is warm, and waits for its turn."""
    if gate is not None:
        Path(f"{gate}.ready").touch()
        while not gate.exists():
            time.sleep(0.1)


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each contender's figures. They take turns, so that a change of load affects them alike."""
    figures = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in figures) for name in contenders}


def seconds_per_call(
    call: Callable[[], object], count: int, wait: Callable[[], None] = lambda: None
) -> float:
    """The mean time of `count` calls. `wait` returns when the device is idle."""
    wait()
    started = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - started) / count


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *[f"| {' | '.join(map(str, line))} |" for line in lines], sep="\n", flush=True)
