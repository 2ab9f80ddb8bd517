"""Runs the examples in docs/modules.md. tests/libraries runs those that need a library."""

import os
import runpy
import shlex
import subprocess
import sys

import pytest

import aotc
from tests.support.manual import blocks_under, only_trace
from tests.support.processes import ROOT, aotc_command


@pytest.mark.compiled
def test_the_manual_takes_a_module_to_a_prewarmed_one(tmp_path):
    model, command, server = blocks_under("modules", "Build from examples")
    (tmp_path / "ranker.py").write_text(model)
    (tmp_path / "serve.py").write_text(server)
    built = aotc_command(*shlex.split(command)[1:], cwd=tmp_path)
    assert "100.0% of the work is compiled" in built.stdout, built.stderr
    env = {**os.environ, "PATH": "", "PYTHONPATH": str(ROOT)}
    served = subprocess.run(
        [sys.executable, "serve.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (served.stdout, served.stderr) == (server.rpartition("# ")[2], "")


@pytest.mark.filterwarnings("ignore::aotc.FallbackWarning")
def test_the_manual_compiles_a_module_and_a_function(tmp_path, monkeypatch):
    only_trace(monkeypatch)
    (tmp_path / "example.py").write_text(*blocks_under("modules", "Compile"))
    names = runpy.run_path(str(tmp_path / "example.py"))
    model, swish = aotc.stats(names["model"]), aotc.stats(names["swish"])
    assert (model["builds"], model["calls"], swish["builds"]) == (1, {"dynamic": 1}, 1)
