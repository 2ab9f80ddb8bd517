"""Measures the cache: a cold build and a rebuild, an archive's size, and how lookups grow with it."""

import argparse
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import print_table, run_aotc

from aotc.bench.timing import in_turns
from aotc.cache.manifest import publish_bundle, read_program, scan_manifests
from cache_store import Store, open_writer


def timed(*words: object) -> float:
    """The seconds that one aotc command takes, from the start of its process."""
    return run_aotc(*words)[0]


def fill(store: Store, count: int) -> None:
    """Adds bundles like the first, each for a config that differs in one field, until there are `count`."""
    manifests, _ = scan_manifests(store)
    first = manifests[0]
    ranks = [{"backbone": read_program(store, first, 0, "backbone")}]
    with open_writer(store) as writer:
        for number in range(len(manifests), count):
            config = first.identity.given | {"rms_norm_eps": number}
            identity = replace(first.identity, given=config, saved=config)
            publish_bundle(
                writer, identity, first.recipe, first.target, first.task, ranks, first.requires, {}
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch:
        # A temporary folder of its own, so that the cold build also compiles the headers.
        os.environ |= {"AOTC_CACHE_DIR": f"{scratch}/cache", "TMPDIR": scratch}
        cold = timed("build", "--model", model)
        again = in_turns({"": partial(timed, "build", "--model", model)}, 5)[""]
        timed("export", "-o", f"{scratch}/model.tar")
        rows = [
            ("cold build", f"{cold:.1f} s"),
            ("rebuild with nothing to do", f"{again:.2f} s, 1/{cold / again:.0f} of that"),
            ("archive", f"{os.path.getsize(f'{scratch}/model.tar') / 1e6:.2f} MB"),
        ]
        print_table(model, ("", ""), rows)
        commands = {
            "inspect": partial(timed, "inspect"),
            "explain": partial(timed, "explain", "--model", model),
        }
        times = {}
        for count in (1, 100, 1000):
            fill(Store(Path(scratch, "cache")), count)
            times[count] = in_turns(commands, 5)
        lines = [(count, *[f"{seconds:.2f}" for seconds in each.values()]) for count, each in times.items()]
        print_table("Seconds for a whole command", ("bundles", *commands), lines)


if __name__ == "__main__":
    main()
