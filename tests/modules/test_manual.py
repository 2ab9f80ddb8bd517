"""Runs the examples in docs/modules.md."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.processes import ROOT, aotc_command


@pytest.mark.compiled
def test_the_manual_takes_a_module_to_a_prewarmed_one(tmp_path):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / "modules.md").read_text(), re.DOTALL)
    model, command, server = blocks
    (tmp_path / "ranker.py").write_text(model)
    (tmp_path / "serve.py").write_text(server)
    built = aotc_command(*shlex.split(command)[1:], cwd=tmp_path)
    assert "100.0% of the work is compiled" in built.stdout, built.stderr
    env = {**os.environ, "PATH": "", "PYTHONPATH": str(ROOT)}
    served = subprocess.run(
        [sys.executable, "serve.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (served.stdout, served.stderr) == (server.rpartition("# ")[2], "")
