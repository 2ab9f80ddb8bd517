import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest

from aotc.cache.query import list_builds
from aotc.cli import main

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / "examples" / "github-workflow.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    result = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize("name", ["examples/Dockerfile", "examples/github-workflow.yml"])
def test_the_commands_in_an_example_parse(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shard-1.tar").touch()
    text = re.sub(r"\$\{\{.*?\}\}|\*", "1", (ROOT / name).read_text())
    lines = re.findall(r"(?:^|RUN |run: )aotc ([^&\n]+)", text, re.M)
    assert len(lines) >= 2
    for command, *words in map(shlex.split, lines):
        assert main.get_command(click.Context(main), command).make_context(command, words).params


def test_the_example_recipe_has_work_for_each_of_the_workflows_shards():
    shards = re.search(r"shard: \[(.*)\]", WORKFLOW.read_text())[1].split(",")
    assert len(list_builds({}, ROOT / "examples" / "prewarm.yaml")) == 6 >= len(shards)


def test_all_that_the_dockerfile_copies_is_in_the_checkout():
    lines = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "examples" / "Dockerfile").read_text(), re.M)
    sources = " ".join(lines).split()
    assert "aotc" in sources
    assert [name for name in sources if not (ROOT / name).exists()] == []
