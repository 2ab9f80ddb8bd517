"""How time and memory grow with ten times the layers, batch sizes or prompts."""

import contextlib
import json
from pathlib import Path

from harness import print_table, run_aotc

from aotc.bench.race import Contender, Job, Load
from aotc.hf.files import open_model

_Figures = tuple[float, int]  # seconds and bytes


def report_scaling(job: Job, scratch: Path) -> None:
    """Builds and runs the job's model at two depths, with random weights."""
    config = open_model(job["model"]).config
    few = max(config["num_hidden_layers"] // 10, 2)

    def model(layers: int) -> str:
        folder = scratch / f"{layers}-layers"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        return str(folder)

    def build(layers: int, sizes: int) -> _Figures:
        flags = [
            "--target",
            job["device"],
            "--dtype",
            job["dtype"],
            "--cache-dir",
            scratch / f"{layers}-{sizes}",
        ]
        listed = ",".join(map(str, range(1, sizes + 1)))
        return run_aotc("build", "--model", model(layers), "--batch-sizes", listed, *flags)

    def generate(layers: int, prompts: int) -> _Figures:
        options = {"cache_dir": str(scratch / f"{layers}-1")}
        resized = job | {"model": model(layers), "random": True, "load": options}
        with contextlib.closing(Contender("aotc", resized)) as contender:
            return min(contender.generate(Load(prompts, 32, 40)) for _ in range(2)), contender.used_bytes

    base = build(few, 1)
    pairs = {
        f"build: {few} layers, and {few * 10}": (base, build(few * 10, 1)),
        "build: 1 batch size, and 10": (base, build(few, 10)),
        f"generate: {few} layers, and {few * 10}": (generate(few, 1), generate(few * 10, 1)),
        "generate: 10 prompts, and 100": (generate(few * 10, 10), generate(few * 10, 100)),
    }
    rows = [
        (name, f"{a:.2f}, {b:.2f}", f"{b / a:.1f}", f"{x / 1e6:.0f}, {y / 1e6:.0f}", f"{y / x:.1f}")
        for name, ((a, x), (b, y)) in pairs.items()
    ]
    print_table("Ten times the work", ("", "seconds", "ratio", "MB", "ratio"), rows)
