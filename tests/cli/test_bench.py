"""`aotc bench`. What it measures is not asserted, only that it runs what it says."""

import json

import pytest

import aotc
from tests.support.decoders import save_tiny
from tests.support.processes import aotc_command


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    save_tiny(root / "model", "llama", num_hidden_layers=1)
    aotc.build(root / "model", cache_dir=root / "cache", level=0)
    flags = ["--model", root / "model", "--cache-dir", root / "cache", "--peer", "eager", "--rounds", 1]
    return lambda *more: aotc_command("bench", *flags, "--prompt-tokens", 4, *more)


def test_the_bundle_and_each_peer_get_a_rate(bench):
    report = json.loads(bench("--max-new-tokens", 3, "--json").stdout)
    assert list(report["tokens_per_second"]) == ["aotc", "eager"] and report["new"] == 3
    assert all(rate > 0 for rate in report["tokens_per_second"].values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--max-new-tokens", 500], "aotc failed: max_model_len"), (["--dtype", "bf16"], "dtype")],
)
def test_what_cannot_be_timed_is_an_error(flags, cause, bench):
    done = bench(*flags)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
