import os
import shutil
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

from aotc.cache.location import open_store
from aotc.cli import main
from aotc.recipes.options import parse_option
from cache_store import Store
from tests.support.bundles import flip_bit, publish
from tests.support.processes import ROOT

# What each shell is given after the line in the manual: it prints the completions of `aotc verify `.
SHELLS = {
    "bash": 'COMP_WORDS=(aotc verify "") COMP_CWORD=2; _aotc_completion aotc; echo "${COMPREPLY[@]}"',
    "zsh": "_describe() { print -l $completions_with_descriptions }; "
    'words=(aotc verify "") CURRENT=3; $_comps[aotc]',
    "fish": "complete --do-complete 'aotc verify '",
}


def offered(*words):
    items = ShellComplete(main, {}, "aotc", "").get_completions(list(map(str, words[:-1])), words[-1])
    return [item.value if item.type == "plain" else item.type for item in items]


def test_commands_flags_recipes_and_paths_are_completed():
    assert offered("ex") == ["explain", "export"]
    assert offered("build", "--tr") == ["--trust-remote-code"]
    assert offered("build", "--recipe", "gpu") == ["gpu-latency", "gpu-throughput"]
    assert offered("doctor", "--target", "x") == ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
    assert offered("run", "--dtype", "b") == ["bfloat16"]
    for words in (("build", "--recipe", "./"), ("run", "--model", ""), ("import", ""), ("inspect", "./")):
        assert offered(*words) == ["file"]


@pytest.mark.parametrize("choice", ["target", "dtype", "task", "attention", "quantize"])
def test_every_word_that_is_offered_is_accepted(choice):
    words = offered("build", f"--{choice}", "")
    assert len({parse_option(choice, word) for word in words}) == len(words) > 1


def test_keys_come_from_the_cache_that_is_named_even_if_damaged(tmp_path):
    store = Store(tmp_path / "other")
    whole, damaged = sorted(publish(store, tp=tp).key for tp in (1, 2))
    flip_bit(store.root / "bundles" / damaged / "manifest.json")
    for command in (["verify"], ["inspect"], ["export"], ["cache", "rm"], ["push", "url"]):
        assert offered(*command, "--cache-dir", store.root, "") == [whole[:12], damaged[:12]]
    assert offered("run", "--cache-dir", store.root, "--key", whole[:20]) == [whole]
    assert offered("verify", "") == []


@pytest.mark.parametrize("shell", SHELLS)
def test_the_manuals_line_makes_a_shell_complete_keys_without_torch(shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    key = publish(open_store()).key
    (tmp_path / "torch.py").write_text("raise SystemExit('completion imported torch')")
    (tmp_path / "aotc").write_text(f"#!{sys.executable}\nfrom aotc.cli import main\nmain()\n")
    (tmp_path / "aotc").chmod(0o755)
    page = (ROOT / "docs" / "commands.md").read_text()
    (line,) = [line for line in page.splitlines() if f"{shell}_source" in line]
    start = "autoload -U compinit; compinit -u -D\n" if shell == "zsh" else ""
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    done = subprocess.run(
        [shell, "-c", f"{start}{line}\n{SHELLS[shell]}"], env=os.environ | env, capture_output=True, text=True
    )
    assert key[:12] in done.stdout, done.stderr
