"""Builds real configs at their full size, at -O0 in bfloat16, and prints a table. No weights are needed.

    python scripts/sweep/configs.py FOLDER...

Each FOLDER is a model's, or holds the folders of models. It exits with 1 if a build fails with anything
but an aotc.Error.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from apart import apart, prepare
from tiny import tiny_config

import aotc

CRASHES = "crashes"


def build(model, cache):
    """The result, the seconds of processor time, and the process's peak memory in MB."""
    started, result = time.process_time(), "builds"
    try:
        aotc.build(model, cache_dir=cache, level=0, target="cpu", dtype="bfloat16")
    except aotc.Error as error:
        result = f"refused: {error.message.rpartition('cannot be served: ')[2]:.300}"
    except Exception as error:
        result = f"{CRASHES}: {error!r:.300}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return " ".join(result.split()), round(time.process_time() - started), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--unquantized", action="store_true", help="pass over configs that are quantized")
    arguments = parser.parse_args()
    configs = [
        config
        for folder in arguments.folders
        for config in sorted(folder.glob("config.json")) or sorted(folder.glob("*/config.json"))
    ]
    if not configs:
        parser.error("no config.json is in or just below those folders")
    prepare()
    warm_up()
    print("| model | result | seconds | MB |\n| --- | --- | --- | --- |")
    has_crashed = False
    for config in configs:
        if arguments.unquantized and is_quantized(config):
            continue
        try:
            row = apart(build, config.parent)
        except ChildProcessError as error:
            row = f"{CRASHES}: {error}", "", ""
        has_crashed |= row[0].startswith(CRASHES)
        print("|", " | ".join(map(str, (config.parent.name, *row))), "|", flush=True)
    return int(has_crashed)


def is_quantized(config):
    settings = json.loads(config.read_bytes())
    return any(part.get("quantization_config") for part in (settings, settings.get("text_config") or {}))


def warm_up():
    """Does the imports once, for all the forks."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_config("llama").save_pretrained(folder)
        build(Path(folder), Path(folder, "cache"))


if __name__ == "__main__":
    raise SystemExit(main())
