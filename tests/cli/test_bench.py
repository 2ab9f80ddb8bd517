"""`aotc bench`. What it measures is not asserted, only that it runs what it says."""

import json

import pytest

import aotc
from tests.support.decoders import save_tiny
from tests.support.disks import can_evict
from tests.support.processes import aotc_command


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    save_tiny(root / "model", "llama", num_hidden_layers=1)
    aotc.build(root / "model", cache_dir=root / "cache", level=0)
    flags = ["--model", root / "model", "--cache-dir", root / "cache", "--rounds", 1]
    return lambda *more: aotc_command("bench", *flags, "--prompt-tokens", 4, *more)


def test_the_bundle_and_each_peer_get_a_rate(bench):
    report = json.loads(bench("--peer", "eager", "--max-new-tokens", 3, "--json").stdout)
    assert list(report["tokens_per_second"]) == ["aotc", "eager"] and report["new"] == 3
    assert all(rate > 0 for rate in report["tokens_per_second"].values())


def test_every_kind_of_row_gets_a_limit(bench, tmp_path):
    report = json.loads(bench("--limits", "--batch", 2, "--prompt-tokens", 9, "--json").stdout)
    rows, cold = report["rows"], [("cold start", 1, 3)] if can_evict(tmp_path) else []
    assert [(row["name"], row["batch"], row["tokens"]) for row in rows] == [
        ("step", 2, 4), ("step", 1, 9), ("top_p step", 2, 4), ("prompt", 1, 4), ("prompt", 1, 9),
        *cold, ("warmup()", 1, 3),
    ]  # fmt: skip
    assert list(report["not_measured"]) == ([] if cold else ["cold start"])
    assert rows[2]["limit_seconds"] == rows[0]["seconds"] and rows[0]["limit_seconds"] > 0
    assert all(row["seconds"] > 0 and row["limit_seconds"] > 0 for row in rows[5:])
    assert rows[-1]["limited_by"] == "memory, for 2 steps"


def test_random_weights_have_a_warmup_and_no_cold_start(bench):
    *_, warmup, last = bench("--limits", "--batch", 1, "--random-weights").stdout.splitlines()
    assert warmup.startswith("warmup()")
    assert last == "The cold start was not measured: random weights have no file to read."


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--peer", "eager", "--max-new-tokens", 500], "aotc failed: max_model_len"),
        (["--dtype", "bf16"], "dtype"),
        (["--limits", "--prompt-tokens", 500], "more than the context"),
        (["--limits", "--peer", "eager"], "no peers"),
        (["--prompt-tokens", 8], "add --limits"),
    ],
)
def test_what_cannot_be_timed_is_an_error(flags, cause, bench):
    done = bench(*flags)
    assert done.returncode == (2 if "limits" in cause or "--limits" in flags else 1)
    assert cause in done.stderr and "Traceback" not in done.stderr
