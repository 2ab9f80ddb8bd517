"""The two stages of examples/Dockerfile, with namespaces in the place of a container engine."""

import json
import shutil
import stat
import subprocess
import sys

import pytest
import tokenizers

import aotc
from tests.support.decoders import VOCAB, greedy, save_tiny
from tests.support.processes import ROOT, aotc_command

pytestmark = pytest.mark.compiled
COMMIT, UID = "a" * 40, "65532"
# Every file system that the stage could write to is read-only, and its network has no interface that is up.
SECOND_STAGE = f"""
    mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && mount -o remount,bind,ro / &&
    exec unshare --user --map-user={UID} --map-group={UID} env -i "$@"
"""


def second_stage(image, *command, **env):
    variables = {
        "PYTHONPATH": ROOT,
        "PATH": "",
        "AOTC_CACHE_DIR": image / "cache",
        "HF_HUB_OFFLINE": 1,
        **env,
    }
    sandbox = ["unshare", "--user", "--map-root-user", "--mount", "--net", "sh", "-c", SECOND_STAGE, image]
    words = [*sandbox, *[f"{name}={value}" for name, value in variables.items()], sys.executable, *command]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd="/")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The first stage: builds with no weights, ships the cache as an archive, and adds the weights."""
    runner, image = tmp_path_factory.mktemp("runner"), tmp_path_factory.mktemp("image")
    if not shutil.which("unshare") or second_stage(image, "-c", "pass").returncode:
        pytest.skip("needs unshare, and leave to make user namespaces")
    eager = save_tiny(image / "model", "llama", num_hidden_layers=1)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(image / "model" / "tokenizer.json"))
    (image / "model" / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    repository = image / "hub" / "models--example--tiny"
    shutil.copytree(image / "model", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    # The list of the model's files, as `hf download` leaves it.
    listing = {"format_version": 1, "files": {path.name: {} for path in (image / "model").iterdir()}}
    (repository / "trees").mkdir()
    (repository / "trees" / f"{COMMIT}.json").write_text(json.dumps(listing))

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(image / "model" / name, runner)
    built = aotc.build(runner, cache_dir=runner / "cache", target=["x86-64-v2", "x86-64-v3"], level=1)
    assert aotc_command("export", "-o", runner / "all.tar", "--cache-dir", runner / "cache").returncode == 0
    pins = [word for digest in built.digests for word in ("--digest", digest)]
    assert aotc_command("import", runner / "all.tar", *pins, "--cache-dir", image / "cache").returncode == 0
    return image, eager, built


def test_the_second_stage_is_as_bare_as_it_is_meant_to_be(image):
    probe = """if 1:
        import os, shutil, socket, sys
        print(os.getuid(), shutil.which("g++"), "HOME" in os.environ, [n for _, n in socket.if_nameindex()])
        print([os.access(folder, os.W_OK) for folder in (sys.argv[1], "/")])
    """
    done = second_stage(image[0], "-c", probe, image[0] / "cache")
    assert done.stdout.splitlines() == [f"{UID} None False ['lo']", "[False, False]"], done.stderr
    shipped = [path for name in ("bundles", "objects") for path in (image[0] / "cache" / name).rglob("*")]
    assert shipped and all(path.stat().st_mode & stat.S_IROTH for path in shipped)


@pytest.mark.parametrize("source", ["folder", "hub cache"])
def test_the_second_stage_answers_as_eager_does(source, image):
    folder, eager, built = image
    model = folder / "model" if source == "folder" else "example/tiny"
    flags = ["--model", model, "--json"]
    gate = second_stage(folder, "-m", "aotc", "explain", *flags, HF_HUB_CACHE=folder / "hub")
    assert json.loads(gate.stdout)["keys"] == built.keys[1:], gate.stderr
    prompt = ["--prompt", "w5 w9 w77", "--max-new-tokens", 5, "--digest", built.digests[source == "folder"]]
    done = second_stage(folder, "-m", "aotc", "run", *flags, *prompt, HF_HUB_CACHE=folder / "hub")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["token_ids"] == greedy(eager, [5, 9, 77], 5)
