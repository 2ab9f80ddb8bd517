"""The main job, compiled, on real checkpoints."""

import json
import os
import re
import shutil
import subprocess
import sysconfig

import pytest
import torch
import transformers

import aotc
from aotc.hf.files import open_model
from tests.support.processes import ROOT, aotc_command, run_ranks, run_without_compiler

pytestmark = [pytest.mark.compiled, pytest.mark.hub]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "def fibonacci(n):\n", "Once"]
NEW = 12
GENERATE = """
    import warnings
    warnings.simplefilter("error")
    model = aotc.load(given["model"], cache_dir=given["cache"], device="cpu")
    result = {
        "batch": model.generate([model.encode(text) for text in given["texts"]], given["new"]),
        "alone": [model.generate(model.encode(text), given["new"]) for text in given["texts"]],
        "stats": aotc.stats(model),
    }
"""


def eager_tokens(model, ids):
    output = model.generate(torch.tensor([ids]), max_new_tokens=NEW, do_sample=False, pad_token_id=0)
    return output[0, len(ids) :].tolist()


def eager_answers(model, name=NAME):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [eager_tokens(model, tokenizer(text).input_ids) for text in TEXTS]


def load_eager(name=NAME):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def build(cache, *flags, model=NAME):
    done = aotc_command("build", "--model", model, "--target", "cpu", "--cache-dir", cache, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def given(model, cache):
    return {"model": model, "cache": cache, "texts": TEXTS, "new": NEW}


@pytest.fixture(scope="module")
def eager():
    return load_eager()


@pytest.fixture(scope="module")
def expected(eager):
    return eager_answers(eager)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("smollm2") / "cache"
    report = build(cache)
    assert (report["builds"][0]["pieces"], report["builds"][0]["distinct"], report["compiled"]) == (31, 3, 8)
    return cache


@pytest.fixture(scope="module")
def sharded(cache):
    build(cache, "--tp", 2)
    return cache


def type_in(page, folder):
    """Runs a page's `aotc` commands in a shell, as they stand, and gives what each printed."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    printed = {}
    for line in [line for block in blocks for line in block.splitlines() if line.startswith("aotc ")]:
        done = subprocess.run(["bash", "-c", line], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stdout, done.stderr)
        printed[line.split()[1]] = done.stdout
    return printed


def test_the_commands_of_getting_started_run_as_typed(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("AOTC_CACHE_DIR", str(shutil.copytree(cache, tmp_path / "cache")))
    printed = type_in("docs/getting-started.md", tmp_path)
    assert "river" in printed["run"].lower()
    assert f"agrees with eager ({NAME})" in printed["verify"] and "on text and token ids" in printed["verify"]


def test_the_commands_of_the_readme_run_as_typed(sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("AOTC_CACHE_DIR", str(sharded))
    assert "river" in type_in("README.md", tmp_path)["run"].lower()


def test_a_moved_cache_gives_transformers_tokens_with_no_compiler(cache, expected, tmp_path):
    moved = shutil.copytree(cache, tmp_path / "là bas" / "cache")
    (tmp_path / "link").symlink_to(moved)
    result = run_without_compiler(GENERATE, given(NAME, tmp_path / "link"))
    assert result["batch"] == result["alone"] == expected
    assert result["stats"]["calls"].keys() == {"1", "dynamic"} and not result["stats"]["fallbacks"]


def test_two_ranks_give_transformers_tokens(sharded, expected):
    for result in run_ranks(2, GENERATE, given(NAME, sharded)):
        assert result["batch"] == result["alone"] == expected


def test_run_starts_its_ranks_and_answers_a_chat(sharded, eager):
    prompt, tokenizer = "Name three rivers.", transformers.AutoTokenizer.from_pretrained(NAME)
    flags = [
        "--tp",
        2,
        "--chat",
        "--prompt",
        prompt,
        "--max-new-tokens",
        NEW,
        "--cache-dir",
        sharded,
        "--json",
    ]
    done = aotc_command("run", "--model", NAME, *flags, env={"PATH": ""})
    assert done.returncode == 0, done.stderr
    chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids, answer = eager_tokens(eager, chat["input_ids"]), json.loads(done.stdout)
    assert (answer["token_ids"], answer["text"]) == (ids, tokenizer.decode(ids, skip_special_tokens=True))


def test_a_fine_tune_saved_by_transformers_hits_and_gives_its_own_tokens(cache, expected, tmp_path):
    tuned = load_eager()
    torch.manual_seed(0)
    with torch.no_grad():
        for layer in tuned.model.layers:
            layer.mlp.down_proj.weight.add_(torch.randn_like(layer.mlp.down_proj.weight) * 0.05)
    tuned.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(tmp_path)
    assert run_without_compiler(GENERATE, given(tmp_path, cache))["alone"] == eager_answers(tuned) != expected


def test_a_second_build_neither_compiles_nor_imports_torch(cache):
    flags = ["--model", NAME, "--target", "cpu", "--cache-dir", cache, "--json"]
    done = aotc_command("build", *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (json.loads(done.stdout)["compiled"], json.loads(done.stdout)["reused"]) == (0, 8)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and "torch" not in imported


def test_the_same_model_with_more_layers_compiles_nothing(cache, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(open_model(NAME).config | {"num_hidden_layers": 33}))
    report = build(shutil.copytree(cache, tmp_path / "cache"), model=tmp_path)
    assert (report["builds"][0]["pieces"], report["compiled"], report["reused"]) == (34, 0, 8)


def test_results_are_kept_across_calls_and_a_removed_bundle_keeps_serving(cache, eager, expected, tmp_path):
    model = aotc.load(NAME, cache_dir=shutil.copytree(cache, tmp_path / "cache"), device="cpu")
    ids = torch.tensor([model.encode(TEXTS[0])])
    kept = model(input_ids=ids).logits
    shutil.rmtree(tmp_path / "cache")
    model(input_ids=ids.flip(1))
    assert model.generate(ids[0], NEW) == expected[0]
    torch.testing.assert_close(kept, eager(ids).logits, atol=1e-3, rtol=1e-3)


def test_a_flipped_bit_is_named_before_any_code_loads_and_a_build_repairs_it(cache, tmp_path):
    (key,) = build(cache)["keys"]
    cache = shutil.copytree(cache, tmp_path / "cache")
    files = json.loads((cache / "bundles" / key / "manifest.json").read_text())["files"]
    victim = cache / next(name for name in files if name.endswith(".so"))
    data = bytearray(victim.read_bytes())
    data[len(data) // 2] ^= 1
    victim.unlink()
    victim.write_bytes(data)
    with pytest.raises(aotc.CorruptArtifact, match=victim.name):
        aotc.load(NAME, cache_dir=cache)
    assert aotc_command("verify", "--cache-dir", cache).returncode == 1
    assert build(cache)["compiled"] == 1
    assert aotc_command("verify", key, "--cache-dir", cache).returncode == 0


def test_distilgpt2_gives_transformers_tokens_on_one_rank_and_two(tmp_path):
    name = "distilbert/distilgpt2"
    expected = eager_answers(load_eager(name), name)
    build(tmp_path, "-O1", model=name)
    build(tmp_path, "-O0", "--tp", 2, model=name)
    results = [
        run_without_compiler(GENERATE, given(name, tmp_path)),
        *run_ranks(2, GENERATE, given(name, tmp_path)),
    ]
    assert all(result["batch"] == result["alone"] == expected for result in results)
