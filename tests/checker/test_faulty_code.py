"""What a build does with code that fails its check. The compiler is made to compile another piece."""

import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import aotc
from aotc.cache.checks import artifact_checks
from aotc.cache.manifest import read_manifest
from aotc.checker.bundle import check_bundle
from aotc.cli.inspect import inspect
from aotc.compiler.backend import crew, pool
from aotc.compiler.backend.process import WorkerProcess
from cache_store import Store

pytestmark = pytest.mark.compiled


class Stage(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return (x * self.factor).sin()


class Stages(nn.Module):
    """Three pieces, with a cut between each two."""

    def __init__(self):
        super().__init__()
        self.sound, self.mended, self.broken = Stage(1.25), Stage(2.25), Stage(3.25)

    def forward(self, x):
        return self.broken(self.mended(self.sound(x).sinh()).cosh())


def miscompile(request):
    """Gives `mended` a wrong constant at first, and has `broken` always take its rows for far longer."""
    piece = request["job"]["piece"]
    if not request["safer"]:
        piece = piece.replace("2.25", "2.5")
    if "3.25" in piece:
        piece = piece.replace(",48]", ",48000]")
    return request | {"job": request["job"] | {"piece": piece}}


def build(cache, change, runnable=True):
    send = WorkerProcess.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WorkerProcess, "send", lambda self, r: send(self, change(r) if "link" in r else r))
        patch.setattr(pool, "verdict_of", crew.verdict_of)
        patch.setattr(pool, "can_run", lambda target: runnable)
        return aotc.build(Stages().eval(), (torch.randn(4, 48),), dynamic={"x": []}, level=1, cache_dir=cache)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("faulty")
    return cache, build(cache, miscompile)


def shown(cache, *arguments):
    result = CliRunner().invoke(inspect, [*arguments, "--cache-dir", str(cache)], catch_exceptions=False)
    return result.output


def test_the_module_gives_eagers_result_all_the_same(built):
    module, x = aotc.attach(Stages().eval(), cache_dir=built[0]), torch.randn(4, 48)
    torch.testing.assert_close(module(x), Stages()(x))


def test_the_build_says_which_piece_and_why(built):
    _, _, rejected, mended = built[1].builds[0].outcome.notes
    assert "torch's kernels run" in rejected and "broken" in rejected and "crashed with SIGSEGV" in rejected
    assert "mended" in mended and "safer" in mended and "result 0 is wrong in" in mended


def test_inspect_says_how_each_artifact_was_checked(built):
    cache, result = built
    [bundle] = json.loads(shown(cache, result.keys[0], "--json"))["bundles"]
    sound, mended, broken = bundle["ranks"][0]["programs"]["forward"]["pieces"]
    assert bundle["checked"] and [each["check"] for each in sound["artifacts"]] == [{"how": "run"}]
    assert "is wrong" in mended["artifacts"][0]["check"]["safer"]
    assert broken["artifacts"] == [] and "SIGSEGV" in broken["rejected"]
    text = shown(cache, result.keys[0])
    assert "run beside its steps: 2" in text and "with safer settings" in text and "no code" in text


def test_a_builder_that_cannot_run_the_target_checks_graphs_and_verify_does_the_rest(tmp_path, monkeypatch):
    store = Store(tmp_path)
    result = build(tmp_path, lambda request: request, runnable=False)
    manifest = read_manifest(store, result.keys[0])
    assert [check.how for check in artifact_checks(manifest).values()] == ["graph"] * 3
    assert "aotc verify --against-eager" in manifest.notes[-1]
    assert check_bundle(store, manifest) == []

    # Each artifact is swapped for the first, as if the code generator had gone wrong.
    first, read = manifest.artifacts[0], Store.read_file
    monkeypatch.setattr(
        Store, "read_file", lambda s, b, name: read(s, b, first if name.endswith(".so") else name)
    )
    faults = check_bundle(store, manifest)
    assert len(faults) == 2 and all("differs from its steps" in fault for fault in faults)
