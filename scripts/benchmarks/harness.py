"""What the benchmarks share: options, a gate for a shared device, timed commands, and tables."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from aotc.hf.files import open_model

QUANTIZED = yaml.safe_load((Path(__file__).parents[1] / "configs/quantized.yaml").read_text())
_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "aotc", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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


def save_config(model: str, format: str | None, folder: Path) -> None:
    """Writes the model's config to `folder`, as if it were published in one of `QUANTIZED`, or as it is."""
    added = {"quantization_config": QUANTIZED[format]} if format else {}
    (folder / "config.json").write_text(json.dumps(open_model(model).config | added))


def run_aotc(*words: object) -> tuple[float, int]:
    """The seconds that one aotc command takes from its start, and the peak bytes of its largest process."""
    started = time.perf_counter()
    # A child's peak starts from its parent's, so the parent is a small process of its own.
    done = subprocess.run([sys.executable, "-c", _PEAK, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - started, int(done.stdout.split()[-1]) * 1024


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *[f"| {' | '.join(map(str, line))} |" for line in lines], sep="\n", flush=True)
