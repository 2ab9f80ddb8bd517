"""The time and memory of `aotc build -O0`, which only traces, for a decoder of 9 layers and of 90.

    python scripts/benchmarks/tracing.py [MODEL...]

Each MODEL needs only a config.json. Its kinds of layer repeat, in their order, up to the depth.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from harness import print_table, run_aotc

from aotc.hf.files import open_model

_DEPTHS = (9, 90)


def with_depth(config: dict[str, Any], depth: int) -> dict[str, Any]:
    """`config` with this many layers in its decoder, and with weights that are not quantized."""
    config = {name: value for name, value in config.items() if name != "quantization_config"}
    if text := config.get("text_config"):
        return config | {"text_config": with_depth(text, depth)}
    lists = {
        name: list(itertools.islice(itertools.cycle(value), depth))
        for name, value in config.items()
        if isinstance(value, list) and len(value) == config["num_hidden_layers"]
    }
    return config | lists | {"num_hidden_layers": depth}


def build(config: dict[str, Any]) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = ["-O0", "--dtype", "bfloat16", "--target", "cpu", "--cache-dir", Path(folder, "cache")]
        return run_aotc("build", "--model", folder, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[str(Path(__file__).parents[1] / "configs/llama-8b")])
    rows = []
    for model in parser.parse_args().models:
        config = open_model(model).config
        (a, x), (b, y) = (build(with_depth(config, depth)) for depth in _DEPTHS)
        rows.append((Path(model).name, f"{a:.0f}, {b:.0f}", f"{b / a:.1f}", f"{x / 1e6:.0f}, {y / 1e6:.0f}"))
    print_table("A build of 9 layers, and of 90", ("model", "seconds", "ratio", "MB"), rows)


if __name__ == "__main__":
    main()
