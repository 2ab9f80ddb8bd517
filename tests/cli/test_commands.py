import errno
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

import aotc
from aotc.api import diagnosis
from aotc.cache.manifest import Identity
from aotc.cli.contents import group_modules
from aotc.events import Outcome
from aotc.platform import host
from aotc.platform.packages import TorchBuild
from cache_store import Store
from tests.support.bundles import CONFIG, SAVED, aotc_command, flip_bit, model_folder, publish

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "the cache"))
    monkeypatch.setattr(host, "gpus", tuple)
    return Store(tmp_path / "the cache")


@pytest.fixture
def model(tmp_path):
    return model_folder(tmp_path / "tiny")


@pytest.fixture
def compiler(monkeypatch):
    """Stands in for the model layer, and lists the builds that reach it."""

    def build_pretrained(files, recipe, target, store, options):
        module.builds.append((recipe, target.name, options))
        options.progress.advance(1, 1, "piece [one]")
        identity = Identity("transformers", files.name, files.config, SAVED, {})
        manifest = publish(store, identity=identity, target=target.name, notes=["mind this"], **vars(recipe))
        return Outcome(manifest, pieces=31, distinct=3, compiled=4, reused=2, notes=())

    module = types.SimpleNamespace(build_pretrained=build_pretrained, builds=[])
    monkeypatch.setitem(sys.modules, "aotc.frontend.pretrained", module)
    return module


def as_json(*words):
    return json.loads(aotc_command(*words, "--json").stdout)


def test_build_prints_a_summary_with_progress_on_stderr(store, model, compiler):
    result = aotc_command("build", "--model", model, "--tp", "2", "--batch-sizes", "8, 1", "-O1", "-j", "3")
    ((recipe, _, options),) = compiler.builds
    assert (recipe.tp, recipe.batch_sizes, recipe.level, options.jobs) == (2, (1, 8), 1, 3)
    (stored,), _ = store.scan()
    for words in ("31, of which 3 distinct", "4 compiled, 2 reused", stored.key, stored.digest, "mind this"):
        assert words in result.stdout
    assert result.stderr == "[1/1] piece [one]\n"


def test_a_second_build_stops_at_the_lookup_unless_a_choice_changes(store, model, compiler):
    first, second = as_json("build", "--model", model), aotc.build(model, dtype="fp32")
    assert (second.keys, second.digests, second.compiled) == (first["keys"], first["digests"], 0)
    assert len(compiler.builds) == 1
    assert aotc.build(model, batch_sizes=[1, 2]).keys != first["keys"]


@pytest.mark.parametrize("pattern", ["*.so", "backbone.json", "manifest.json"])
def test_verify_and_explain_name_damage_and_build_repairs_it(store, model, compiler, pattern):
    aotc.build(model)
    (path,) = store.root.rglob(pattern)
    flip_bit(path)
    for command in (["verify"], ["explain", "--model", model]):
        result = aotc_command(*command)
        assert result.exit_code == 1 and str(path) in result.output
    aotc.build(model)
    assert len(compiler.builds) == 2
    assert as_json("verify")["ok"] is True


def test_shards_of_a_recipe_together_build_what_explain_asks_for(store, model, compiler, tmp_path):
    recipe = tmp_path / "all.yaml"
    recipe.write_text("model: tiny\ntargets: [x86-64-v2, sm_90]\ntp: [1, 2]\n")
    assert len(as_json("build", "--recipe", recipe, "--shard", "1/2")["keys"]) == 2
    gate = aotc_command("explain", "--recipe", recipe)
    assert gate.exit_code == 1 and "2 of 4 lookups failed" in gate.stderr
    aotc.build(recipe=recipe, shard=(2, 2))
    built = [(target, recipe.tp, recipe.dtype) for recipe, target, _ in compiler.builds]
    cpu, gpu = ("x86-64-v2", "float32"), ("sm_90", "bfloat16")
    assert built == [(target, tp, dtype) for target, dtype in (cpu, gpu) for tp in (1, 2)]
    assert sorted(as_json("explain", "--recipe", recipe)["keys"]) == store.keys()


def test_a_mistake_in_the_last_model_shows_before_the_first_is_built(store, model, compiler, tmp_path):
    result = aotc_command("build", "--model", model, "--model", tmp_path)
    assert (result.exit_code, compiler.builds) == (1, [])
    assert "has no config.json" in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 0",
        "--dtype int4",
        "-O7",
        "--target z80",
        "--batch-sizes 1,x",
        "--jobs 0",
        "--quantize awq",
        "--lora-rank -1",
        "--task a/b",
        "--shard 0/2",
        "--recipe nope",
    ],
)
def test_a_wrong_choice_exits_2_with_one_sentence_and_a_hint(store, model, flags):
    result = aotc_command("build", "--model", model, *flags.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == ["error", "hint"]
    assert not store.root.exists()


def test_an_attention_backend_that_is_not_built_in_gets_a_warning(store, model, compiler):
    assert "warning" not in aotc_command("build", "--model", model, "--attention", "SDPA").stderr
    assert "warning: attention Mine" in aotc_command("build", "--model", model, "--attention", "Mine").stderr
    assert [recipe.attention for recipe, _, _ in compiler.builds] == ["sdpa", "Mine"]


def test_load_misses_with_the_build_command_or_the_world_size(store, model):
    publish(store, tp=2)
    with pytest.raises(aotc.CacheMiss, match="hint: aotc build --model"):
        aotc.load(model, attention=print)
    with pytest.raises(aotc.CacheMiss, match="tp times pp is 2, but the world size is 1"):
        aotc.load(model, tp=2)


def test_every_public_name_resolves():
    assert all(getattr(aotc, name) for name in aotc.__all__)


def test_a_misspelt_keyword_gets_the_nearest_name(model):
    with pytest.raises(aotc.UsageError, match="did you mean batch_sizes"):
        aotc.build(model, batchsizes=[1])


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (aotc.BuildError("it broke", "mend it"), 1, "error: it broke\nhint: mend it"),
        (OSError(errno.ENOSPC, "No space left on device", "/c/x"), 1, "device: /c/x\nhint: free some space"),
        (KeyboardInterrupt(), 130, "error: interrupted"),
        (ZeroDivisionError("oops"), 1, "ZeroDivisionError: oops"),
    ],
)
def test_a_failure_has_a_traceback_only_with_v(store, model, compiler, error, status, words):
    def fail(*_):
        raise error

    compiler.build_pretrained = fail
    result = aotc_command("build", "--model", model)
    assert result.exit_code == status and words in result.stderr and "Traceback" not in result.stderr
    assert "Traceback" in aotc_command("build", "--model", model, "-v").stderr


def test_inspect_lists_bundles_and_keeps_a_name_as_text(store):
    name = "[bold]it's\x1b[2J $(x)"
    bundle = publish(
        store, identity=Identity("transformers", name, CONFIG, SAVED, {}), tp=2, batch_sizes=(1, 8)
    )
    listing = as_json("inspect")
    expected = {
        "key": bundle.key,
        "model": name,
        "target": host.cpu().name,
        "dtype": "float32",
        "tp": 2,
        "pp": 1,
    }
    expected |= {"batch_sizes": [1, 8], "bytes": bundle.stored.bytes}
    assert listing["cache_dir"] == str(store.root)
    assert listing["bundles"][0].items() >= expected.items()
    assert r"[bold]it's\x1b[2J $(x)" in aotc_command("inspect").stdout


def test_inspect_cache_means_the_local_folder_only_if_that_is_a_cache(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cache").mkdir()
    assert as_json("inspect", "cache")["cache_dir"] == str(store.root)
    publish(Store(tmp_path / "cache"))
    assert as_json("inspect", "cache")["cache_dir"] == str(tmp_path / "cache")
    assert as_json("inspect", "cache", "--cache-dir", store.root)["cache_dir"] == str(store.root)
    assert "is not an aotc cache" in aotc_command("inspect", tmp_path).stderr


def test_inspect_goes_on_past_a_damaged_manifest(store):
    damaged, whole = publish(store), publish(store, level=1)
    flip_bit(store.root / "bundles" / damaged.key / "manifest.json")
    result = aotc_command("inspect")
    assert whole.key[:12] in result.stdout and damaged.key in result.stderr


def test_a_bundle_of_thirty_layers_and_four_ranks_is_shown_once(store):
    bundle = publish(store, layers=30, tp=4, code=b"x" * 2500)
    text = aotc_command("inspect", bundle.key[:6]).stdout
    for words in (
        "Ranks 0-3",
        "30 calls",
        "model.layers.{0-29}.mlp",
        "dynamic, 2.5 kB",
        "reads the KV store",
    ):
        assert words in text
    assert len(text.splitlines()) < 25
    ranks = as_json("inspect", bundle.key)["bundles"][0]["ranks"]
    assert [rank["programs"]["backbone"]["cuts"][0]["count"] for rank in ranks] == [30] * 4


def test_modules_are_grouped_by_their_first_index():
    names = ["h.0.fc1", "h.1.fc1", "h.3.fc1", "h.3.e.7", "norm", ""]
    assert group_modules(names) == ["h.{0-1,3}.fc1", "h.3.e.7", "norm"]


def test_verify_fails_where_there_is_no_cache(store):
    result = aotc_command("verify")
    assert result.exit_code == 1 and "no aotc cache" in result.stderr


def test_explain_answers_for_another_target_with_both_values(store, model, tmp_path):
    bundle = publish(store, target="sm_90", tp=2)
    hit = aotc_command("explain", "--model", model, "--target", "sm_90", "--tp", "2")
    assert hit.exit_code == 0 and bundle.digest in hit.stdout
    changed = model_folder(tmp_path / "changed", {**CONFIG, "hidden_size": 32})
    words = ("explain", "--model", changed, "--target", "sm_80")
    missed = aotc_command(*words)
    rows = [line.split() for line in missed.stdout.splitlines()[-3:]]
    assert rows == [["config.hidden_size", "64", "32"], ["ranks", "2", "1"], ["target", "sm_90", "sm_80"]]
    assert missed.exit_code == 1 and "hint: aotc build" in missed.stderr
    (refused,) = as_json(*words)["lookups"][0]["refused"]
    assert refused["differences"][0] == {"field": "config.hidden_size", "built": 64, "wanted": 32}


def test_doctor_gives_each_problem_its_fix(store, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(diagnosis, "torch_build", lambda: TorchBuild("2.99.0", None))
    store.root.mkdir()
    store.root.chmod(0o777)
    result = aotc_command("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["can_build"], report["can_load"]) == (1, False, True)
    for problem, fix, stops in [
        ("2.99.0", "2.16", None),
        ("compiler", "g++", "build"),
        ("anyone", "chmod", None),
    ]:
        (found,) = [each for each in report["findings"] if problem in each["problem"]]
        assert fix in found["fix"] and found["stops"] == stops


def test_commands_that_only_look_import_no_torch(store, model):
    key = publish(store, tp=2).key
    commands = [["--help"], ["inspect", "cache"], ["inspect", key], ["verify"]]
    commands += [
        [name, "--model", str(model), "--tp", "2", "--target", "cpu"] for name in ("explain", "build")
    ]
    commands.append(["run", "--model", str(model), "--tp", "4", "--prompt", "a miss"])
    code = (
        "import sys, aotc; from tests.support.bundles import aotc_command;"
        f"print([aotc_command(*words).exit_code for words in {commands}],"
        "{'torch', 'transformers', 'triton', 'huggingface_hub', 'rich.console', 'fsspec'}"
        "& set(sys.modules))"
    )
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "-c", code], cwd=model, env=env, capture_output=True, text=True)
    assert result.stdout.strip() == "[0, 0, 0, 0, 0, 0, 1] set()", result.stderr
