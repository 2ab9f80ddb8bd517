"""Real builds and real artifacts: interrupted, side by side, damaged, and removed from under a server."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import aotc
from aotc.platform import executable
from aotc.runtime.execute import artifacts
from cache_store import Store
from cache_store.prune import prune, remove
from tests.support.bundles import aotc_command
from tests.support.processes import ROOT, processes_in, wait_until
from tests.support.stores import whole_keys

pytestmark = [pytest.mark.compiled, pytest.mark.filterwarnings("error::aotc.FallbackWarning")]

NET = """
import torch

class Net(torch.nn.Module):
    def forward(self, x):
        return (x - x.mean(0) + torch.tensor([0.0, 1.0, 2.0, 3.0, 4.0, 5.0])).sin()

def make():
    return Net(), (torch.ones(4, 6),)
"""


def start_build(root, sizes):
    words = ["build", "--model", f"{root}/net.py:make", "--target", "cpu", "--batch-sizes", sizes, "-j", "1"]
    return subprocess.Popen(
        [sys.executable, "-m", "aotc", *words, "--cache-dir", root / "cache", "--json"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs deaf to Ctrl-C, and these tests may be one.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")
    (root / "net.py").write_text(NET)
    return root


@pytest.fixture(scope="module")
def interrupted(root):
    """What a build leaves at Ctrl-C, which comes while its worker runs the C++ compiler."""
    with start_build(root, "2") as build:
        wait_until(lambda: len(processes_in(root / "cache")) > 1 or build.poll() is not None)
        build.send_signal(signal.SIGINT)
        errors = build.communicate()[1]
    wait_until(lambda: not processes_in(root / "cache"))
    return SimpleNamespace(
        status=build.returncode,
        errors=errors,
        left=[*root.glob("cache/bundles/*"), *root.glob("cache/staging/*")],
        finished=len(list(root.glob("cache/actions/*/*"))),
    )


@pytest.fixture(scope="module")
def reports(root, interrupted):
    """Of two builds at once, of overlapping bundles."""
    builds = [start_build(root, sizes) for sizes in ("2", "2,6")]
    outputs = [build.communicate() for build in builds]
    assert [build.returncode for build in builds] == [0, 0], outputs
    return [json.loads(out) for out, _ in outputs]


@pytest.fixture
def store(root, reports, tmp_path):
    store = Store(shutil.copytree(root / "cache", tmp_path / "cache"))
    remove(store, reports[0]["keys"])
    return store


def load(store):
    (key,) = store.keys()
    return aotc.load(key=key, cache_dir=store.root, weights={})


def assert_right(model, rows):
    x = torch.randn(rows, 6)
    torch.testing.assert_close(model(x), (x - x.mean(0) + torch.arange(6.0)).sin())


def test_ctrl_c_leaves_no_process_no_bundle_and_no_litter(interrupted):
    assert (interrupted.status, interrupted.left) == (130, []), interrupted.errors
    assert "Traceback" not in interrupted.errors


def test_the_next_builds_finish_side_by_side_and_compile_each_artifact_once(root, interrupted, reports):
    assert whole_keys(Store(root / "cache")) == {key for report in reports for key in report["keys"]}
    # Sizes 2 and 6, the 4 of the example, and any size.
    assert sum(report["compiled"] for report in reports) == 4 - interrupted.finished
    assert [report["compiled"] + report["reused"] for report in reports] == [3, 4]


def test_sizes_between_and_above_those_built_are_served(store):
    model = load(store)
    for rows in (1, 2, 3, 4, 5, 300):
        assert_right(model, rows)
    assert aotc.stats(model)["calls"] == {"2": 1, "4": 1, "dynamic": 4}


def test_200_truncations_flips_and_deletions_are_named_before_any_code_is_loaded(store, monkeypatch):
    (key,) = store.keys()
    paths = [store.root / name for name in (*store.read(key).files, f"bundles/{key}/manifest.json")]
    assert {path.suffix for path in paths} == {".so", ".safetensors", ".json"}
    generator = random.Random(0)
    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "open_artifact", lambda path, device: pytest.fail(f"{path} was loaded"))
        for _ in range(200):
            path, kind = generator.choice(paths), generator.random()
            whole = path.read_bytes()
            data, position = bytearray(whole), generator.randrange(len(whole))
            data[position] ^= 1 << generator.randrange(8)
            path.unlink()
            if kind < 0.9:
                path.write_bytes(data if kind < 0.5 else data[:position])
            with pytest.raises(aotc.CorruptArtifact) as caught:
                load(store)
            assert str(path) in caught.value.message
            path.write_bytes(whole)
    assert_right(load(store), 3)


def test_a_server_opens_its_artifacts_after_a_prune_and_after_they_came_back(store, root):
    model = load(store)
    assert_right(model, 2)
    prune(store, max_size=0)
    assert not list(store.root.glob("objects/*/*"))
    assert_right(model, 4)
    shutil.copytree(root / "cache", store.root, dirs_exist_ok=True)
    for rows in (3, 1, 2, 4):
        assert_right(model, rows)


def test_what_was_checked_is_what_runs_though_the_files_are_written_over(store):
    model = load(store)
    assert_right(model, 2)
    # Checked before any file is spoilt, as one that is mapped would then end this process.
    assert str(store.root) not in Path("/proc/self/maps").read_text()
    for path in store.root.glob("objects/*/*"):
        path.write_bytes(b"written in place")
    for rows in (2, 4, 3, 1):
        assert_right(model, rows)


def test_a_loaded_model_holds_no_descriptor(store):
    before = len(os.listdir("/proc/self/fd"))
    model = load(store)
    for rows in (1, 2, 3):
        assert_right(model, rows)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_cache_on_a_noexec_mount_loads_and_doctor_says_so(store, tmp_path):
    (key,), mounted = store.keys(), tmp_path / "mounted"
    mounted.mkdir()
    script = 'mount -t tmpfs -o noexec tmpfs "$1" && cp -r "$0/." "$1" && shift && exec "$@"'
    within = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, store.root, mounted]
    if not shutil.which("unshare") or subprocess.run([*within, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace of its own")
    code = f"""if True:
        import aotc, torch
        from aotc.cli import main
        model, x = aotc.load(key={key!r}, cache_dir={str(mounted)!r}, weights={{}}), torch.randn(3, 6)
        torch.testing.assert_close(model(x), (x - x.mean(0) + torch.arange(6.0)).sin())
        main(["doctor", "--cache-dir", {str(mounted)!r}])
    """
    done = subprocess.run([*within, sys.executable, "-c", code], capture_output=True, text=True)
    assert "is on a noexec mount" in done.stdout and "Can load: yes" in done.stdout, done.stderr


def test_a_load_and_doctor_both_say_when_code_cannot_run_from_memory(store, monkeypatch):
    def refuse():
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(executable, "_memory_file", refuse)
    with pytest.raises(aotc.Error, match="cannot run code from memory: Permission denied"):
        assert_right(load(store), 2)
    result = aotc_command("doctor", "--cache-dir", store.root)
    assert result.exit_code == 1
    assert "cannot run code from memory" in result.stdout and "Can load: no" in result.stdout
