"""Installs aotc in a new environment, which borrows its dependencies from this one, and uses it there."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.decoders import greedy, save_tiny
from tests.support.encoders import save_tokenizer
from tests.support.processes import ROOT

pytest.importorskip("hatchling", reason="builds the wheel, with no download")
PIP = ("-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_aotc_builds_with_a_shipped_recipe_and_runs(form, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    for name in ("aotc", "cache_store"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    python, aotc, (packages,) = venv / "bin/python", venv / "bin/aotc", venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if form == "wheel":
        run(python, *PIP, "wheel", *OFFLINE, source, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false")
        for words in (["init"], ["add", "."], ["commit", "--message", "all"]):
            run(*git, *words, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(python, *PIP, "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(source)

    for name in ("aotc", "cache_store"):
        found = run(python, "-c", f"import {name}; print({name}.__path__[0])", cwd=tmp_path)
        assert found.strip() == str(packages / name) and (packages / name / "py.typed").exists()
    eager = save_tiny(tmp_path / "model", "llama", num_hidden_layers=1, eos_token_id=None)
    save_tokenizer(tmp_path / "model")
    run(aotc, "build", "--model", "model", "--recipe", "cpu", "-O0", cwd=tmp_path)
    answer = run(
        aotc, "run", "--model", "model", "--prompt", "w5 w9", "--max-new-tokens", 3, "--json", cwd=tmp_path
    )
    assert json.loads(answer)["token_ids"] == greedy(eager, [1, 5, 9, 2], 3)
