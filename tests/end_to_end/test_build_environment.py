"""Neither the machine nor the settings of the process that builds reach a bundle."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import torch

import aotc
from tests.support.decoders import tiny_config
from tests.support.processes import ROOT
from tests.support.zoo import CASES

ELSEWHERE = """
import os, platform, socket, sys
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.cpu_count = lambda: 96
socket.gethostname = platform.node = lambda: "other-host"
import torch, aotc
assert torch.__file__.startswith(sys.prefix), torch.__file__
print(*aotc.build("other name", cache_dir="cache", target="cpu", level=0).digests)
"""


def test_another_venv_user_host_and_core_count_give_the_same_bundle(tmp_path):
    here, there = tmp_path / "here" / "other name", tmp_path / "là bas"
    tiny_config("llama", num_hidden_layers=1).save_pretrained(here)
    shutil.copytree(here, there / here.name)
    venv.create(there / "venv", symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": there / "venv"})
    os.rmdir(packages)
    os.symlink(sysconfig.get_path("purelib"), packages)
    env = {"PYTHONPATH": str(ROOT), "HOME": str(there), "USER": "other", "PYTHONHASHSEED": "77"}
    python = there / "venv" / "bin" / os.path.basename(sys.executable)
    done = subprocess.run([python, "-c", ELSEWHERE], cwd=there, env=env, capture_output=True, text=True)
    assert done.stdout.split() == aotc.build(here, target="cpu", level=0).digests, done.stderr


@contextlib.contextmanager
def low_precision():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.fixture(scope="module", params=["module", "pretrained"])
def build(request, tmp_path_factory):
    """Builds into a new cache, and gives the bundle's digest and that of a build with no setting changed."""
    subject = [CASES["factor"].module(), CASES["factor"].examples()]
    if request.param == "pretrained":
        subject = [tmp_path_factory.mktemp("model")]
        tiny_config("llama", num_hidden_layers=1).save_pretrained(subject[0])

    def digests():
        return aotc.build(*subject, cache_dir=tmp_path_factory.mktemp("cache"), target="cpu", level=0).digests

    plain = digests()
    return lambda: (digests(), plain)


SETTINGS = {
    "TF32": low_precision,
    "autocast": lambda: torch.autocast("cpu"),
    "inference mode": torch.inference_mode,
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_of_the_building_process_is_ignored(build, setting):
    with SETTINGS[setting]():
        changed, plain = build()
    assert changed == plain
