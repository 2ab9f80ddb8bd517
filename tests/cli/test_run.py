import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aotc import api
from aotc.api import launch
from aotc.cache.location import open_store
from aotc.platform import host
from aotc.platform.parent import child_variables
from tests.support.bundles import aotc_command, model_folder, publish
from tests.support.echo_rank import Echo
from tests.support.processes import processes_in, wait_until


@pytest.fixture
def run(tmp_path, monkeypatch):
    for ranks in (1, 2):
        publish(open_store(), tp=ranks)
    monkeypatch.setattr(api, "load", lambda **_: Echo())
    monkeypatch.setattr(launch, "RANK_COMMAND", ("-m", "tests.support.echo_rank"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PATH", "")
    model = model_folder(tmp_path / "tiny")
    return lambda *words: aotc_command("run", "--model", model, *words)


def test_run_prints_the_text_or_the_tokens(run):
    assert run("--prompt", "hi", "--chat").stdout == "<hi>\n"
    result = run("--prompt", "abc", "--max-new-tokens", "2", "--json")
    assert json.loads(result.stdout) == {"text": "ab", "token_ids": [97, 98]}


def test_under_torchrun_no_rank_is_started_and_only_the_first_prints(run, monkeypatch):
    monkeypatch.delattr(launch, "launch")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, output in enumerate(["hi\n", ""]):
        monkeypatch.setenv("RANK", str(rank))
        result = run("--prompt", "hi", "--tp", "2")
        assert (result.exit_code, result.stdout) == (0, output)


def test_a_miss_is_one_error_before_any_rank_starts(run, monkeypatch):
    monkeypatch.delattr(launch, "launch")
    result = run("--prompt", "hi", "--tp", "4")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 2)
    assert "here 4" in result.stderr and "--tp 4" in result.stderr


def test_ranks_get_the_prompt_as_typed_and_share_the_cores(run, monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(host, "cores", lambda: 7)
    prompt = "--help $$ ${local_rank} 'é'"
    result = run("--tp", "2", "--prompt", prompt)
    assert (result.exit_code, result.output) == (0, "")
    assert capfd.readouterr() == (f"{prompt} 6\n", "")


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("raise", "error: rank 1 has bad weights\nhint: replace them"),
        ("die", "error: rank 1 was killed by signal 9"),
    ],
)
def test_a_rank_that_fails_gives_one_error_and_no_noise(run, capfd, prompt, expected):
    result = run("--tp", "2", "--prompt", prompt)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 2)
    assert result.stderr.startswith(expected)
    assert capfd.readouterr() == ("", "")


def test_an_adapter_is_loaded_before_the_first_token(run, monkeypatch):
    class Adapted(Echo):
        def load_lora(self, folder):
            self.encode = lambda text, chat: list(map(ord, f"{folder}:{text}"))

    monkeypatch.setattr(api, "load", lambda **_: Adapted())
    assert run("--prompt", "hi", "--lora", "my adapter").stdout == "my adapter:hi\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "nothing to run"),
        (("--prompt", "hi", "--model", "net.py:make"), "a module of your own"),
        (("--audio", "a.wav"), "needs --prompt"),
        (("--prompt", "hi", "--image", "a.png"), "does not take --image"),
    ],
)
def test_an_input_that_the_model_does_not_take_is_wrong_usage(run, words, cause):
    result = run(*words)
    assert result.exit_code == 2 and cause in result.stderr


def test_no_rank_outlives_a_launcher_that_was_killed(run, tmp_path):
    code = "from aotc.api import launch; from aotc.cli import main; "
    code += f"launch.RANK_COMMAND = {launch.RANK_COMMAND}; main()"
    command = [sys.executable, "-c", code, "run", "--model", "tiny", "--tp", "2", "--prompt", "stay"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            assert "generating" in launcher.stdout.readline()
            assert len(processes_in(tmp_path)) == 3
            launcher.kill()
            wait_until(lambda: not processes_in(tmp_path))
        finally:
            for left in processes_in(tmp_path):
                os.kill(left, signal.SIGKILL)


def test_a_child_whose_parent_died_while_it_started_ends_at_once():
    command = [sys.executable, "-c", "from aotc.platform.parent import end_with_parent; end_with_parent()"]
    (variable,) = child_variables()
    assert subprocess.run(command, env=os.environ | child_variables()).returncode == 0
    assert subprocess.run(command, env=os.environ | {variable: str(os.getppid())}).returncode == 1
