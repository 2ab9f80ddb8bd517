"""A bundle of each family and option as release 0.2.0 made it, run by today's code against eager.

Never make the files in 1/families again, nor edit them. They are an archive of -O0 bundles, and the configs
and the Python file that those came from. A bundle holds no weights, so the tests make their own.
"""

import copy
import gzip
import importlib.util
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import aotc
from aotc.cache import lookup
from aotc.cache.manifest import scan_manifests
from aotc.ir import codec
from aotc.platform import host
from aotc.platform.target import Target
from cache_store import Store
from tests.support import encoders, vision_language
from tests.support.beams import eager_beams
from tests.support.bundles import aotc_command
from tests.support.passes import ANSWERS, answers, assert_as_eager, round_weights
from tests.support.processes import ROOT, run_ranks

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")

PINNED = Path(__file__).parent / "1" / "families"
RELEASE = "d6b799c"
TORCH = "2.13.0+cpu"
CALLS = [(rows, role) for rows in (1, 3, 8) for role in ("query", "passage")]
needs_its_python = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="a module's bundle serves the Python that built it, here 3.11"
)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    (root / "bundles.tar").write_bytes(gzip.decompress((PINNED / "bundles.tar.gz").read_bytes()))
    assert aotc_command("import", root / "bundles.tar", "--cache-dir", root / "cache").exit_code == 0
    return root / "cache"


@pytest.fixture
def pinned(cache, monkeypatch):
    """Options that load from the pinned bundles. They hold no native code, so any torch and CPU will do."""
    as_built = replace(lookup.torch_build(), version=TORCH, cuda=None)
    monkeypatch.setattr(lookup, "torch_build", lambda: as_built)
    monkeypatch.setattr(host, "cpu", lambda: Target("x86-64-v2"))
    return {"cache_dir": cache, "device": "cpu"}


@pytest.fixture
def ranker(monkeypatch):
    spec = importlib.util.spec_from_file_location("ranker", PINNED / "ranker.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "ranker", module)
    spec.loader.exec_module(module)
    torch.manual_seed(0)
    return module


def save_checkpoint(name, folder):
    """Saves a pinned config with weights that all matter, and returns the eager model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(PINNED / name, attn_implementation="eager")
    eager = getattr(transformers, config.architectures[0])(config).eval()
    eager.set_experts_implementation("eager")
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, eager.parameters()):
            parameter.add_(torch.randn_like(parameter) * 0.15)
    eager.save_pretrained(folder)
    shutil.copy(PINNED / name / "config.json", folder)
    return eager


@torch.no_grad()
def assert_same_calls(model, eager):
    for rows, role in CALLS:
        x = torch.randn(rows, 4)
        torch.testing.assert_close(model(x, role), eager(x, role))


def test_every_bundle_is_whole_and_can_be_shown(cache):
    manifests, unreadable = scan_manifests(Store(cache))
    assert (len(manifests), unreadable) == (15, [])
    assert aotc_command("verify", "--cache-dir", cache).exit_code == 0
    assert all(aotc_command("inspect", each.key, "--cache-dir", cache).exit_code == 0 for each in manifests)


def test_explain_calls_a_bundle_unchecked_and_its_hint_builds_what_a_load_prefers(cache, tmp_path):
    if lookup.torch_build().version != TORCH:
        pytest.skip(f"a build beside the pinned bundles needs their torch, {TORCH}")
    cache = shutil.copytree(cache, tmp_path / "a cache")
    asked = ("--model", PINNED / "bert", "--target", "x86-64-v2", "--cache-dir", cache)
    assert "unchecked" in aotc_command("explain", *asked).stdout
    (old,) = json.loads(aotc_command("explain", *asked, "--json").stdout)["lookups"]
    assert old["hit"] and old["checked"] is False
    (built,) = json.loads(aotc_command(*shlex.split(old["hint"])[1:], "--json").stdout)["keys"]
    (new,) = json.loads(aotc_command("explain", *asked, "--json").stdout)["lookups"]
    assert new["matches"] == [built, old["key"]]


@pytest.mark.parametrize("name", ["llama", "mixtral", "bamba", "lfm2"])
def test_decoders(name, pinned, tmp_path):
    eager = save_checkpoint(name, tmp_path)
    assert_as_eager(answers(aotc.load(tmp_path, **pinned)), eager)


def test_a_quantized_decoder(pinned, tmp_path):
    eager = round_weights(save_checkpoint("llama", tmp_path), "int8")
    assert_as_eager(answers(aotc.load(tmp_path, quantize="int8", **pinned)), eager)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_decoder_with_an_adapter(pinned, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    eager = peft.get_peft_model(save_checkpoint("llama", tmp_path / "model"), settings).eval()
    eager.save_pretrained(tmp_path / "adapter")
    model = aotc.load(tmp_path / "model", lora_rank=3, **pinned)
    model.load_lora(tmp_path / "adapter")
    assert_as_eager(answers(model), eager)


def test_decoders_over_two_ranks(cache, tmp_path):
    eager = save_checkpoint("llama", tmp_path)
    code = f"""
    from aotc.cache import lookup
    from aotc.platform import host, packages, target
    lookup.torch_build = lambda: packages.TorchBuild({TORCH!r}, None)
    host.cpu = lambda: target.Target("x86-64-v2")
    result = [answers(aotc.load(**given, **split)) for split in (dict(tp=2), dict(pp=2))]
    """
    for rank in run_ranks(2, ANSWERS + code, {"model": tmp_path, "cache_dir": cache, "device": "cpu"}):
        for result in rank:
            assert_as_eager(result, eager)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_vision_language_models(name, pinned, tmp_path):
    eager = save_checkpoint(name, tmp_path)
    vision_language.save_processor(tmp_path, name)
    model, tensors = aotc.load(tmp_path, **pinned), vision_language.batch(name, [[(3, 2), (1, 1)], []])
    vision_language.assert_logits_match(model, eager, tensors)
    tokens = model.generate(**tensors, max_new_tokens=4, ignore_eos=True)
    assert tokens == vision_language.greedy(eager, tensors, 4)


def test_an_encoder(pinned, tmp_path):
    eager = save_checkpoint("bert", tmp_path)
    model = aotc.load(tmp_path, **pinned)
    for batch in (1, 3):
        encoders.assert_same_outputs(model, eager, encoders.tiny_inputs(eager, batch))


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_encoder_decoders(name, pinned, tmp_path):
    eager = save_checkpoint(name, tmp_path)
    model, inputs = aotc.load(tmp_path, **pinned), encoders.tiny_inputs(eager, 3)
    assert model.generate(**inputs, max_new_tokens=6) == encoders.eager_tokens(eager, inputs, 6)
    beams = {"num_beams": 3, "max_new_tokens": 6, "no_repeat_ngram_size": 2}
    assert model.generate(**inputs, **beams) == eager_beams(eager, inputs, **beams)
    encoders.assert_same_outputs(model, eager, inputs | {"decoder_input_ids": torch.randint(3, 99, (3, 5))})


@needs_its_python
@pytest.mark.parametrize("name", ["Scorer", "Ranker"])
def test_an_attached_module(name, pinned, ranker):
    eager = getattr(ranker, name)().eval()
    model = aotc.attach(copy.deepcopy(eager), **pinned)
    assert_same_calls(model, eager)
    assert sum(aotc.stats(model)["calls"].values()) == len(CALLS)
    if name == "Ranker":
        assert model.counter.calls == len(CALLS)
    with pytest.raises(aotc.InputMismatch, match="role"):
        model(torch.randn(3, 4), "title")


@needs_its_python
def test_an_attached_module_reads_its_own_tensors(pinned, ranker):
    eager = ranker.Ranker().eval()
    eager.scorer.offset, eager.scorer.scale = torch.randn(4), torch.randn(4)
    assert_same_calls(aotc.attach(copy.deepcopy(eager), **pinned), eager)


@needs_its_python
@pytest.mark.parametrize(
    ("name", "value"), [("activation", "relu"), ("gains", {"query": 7.0, "passage": 3.0})]
)
def test_a_modules_facts_are_still_checked(name, value, pinned, ranker):
    model = aotc.attach(ranker.Ranker().eval(), **pinned)
    setattr(model.scorer, name, value)
    with pytest.raises(aotc.CacheMiss, match=name), torch.no_grad():
        model(torch.randn(3, 4))
    with pytest.raises(aotc.CacheMiss, match=name):
        aotc.attach(aotc.detach(model), **pinned)


def test_a_module_runs_from_its_state_dict_alone(cache, pinned, ranker):
    (key,) = [each.key for each in scan_manifests(Store(cache))[0] if each.identity.name == "Scorer"]
    eager = ranker.Scorer().eval()
    assert_same_calls(aotc.load(key=key, weights=eager.state_dict(), **pinned), eager)


@needs_its_python
def test_a_loaded_module_takes_its_tensors_and_not_the_bundles_copies(pinned, ranker, monkeypatch):
    eager, read, loads = ranker.Scorer().eval(), [], codec.loads
    eager.offset, eager.scale = torch.randn(4), torch.randn(4)
    monkeypatch.setattr(codec, "loads", lambda *args: read.append(args) or loads(*args))
    loaded = aotc.load(eager, **pinned)
    assert loaded is not eager and len(read) == 1
    assert_same_calls(loaded, eager)


@pytest.mark.compiled
def test_native_code_that_the_release_compiled(ranker, tmp_path):
    command = ["git", "-C", ROOT, "archive", RELEASE, "aotc", "cache_store"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs git, and a clone whose history has commit {RELEASE}")
    release, cache = tmp_path / "release", tmp_path / "cache"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(release, filter="data")
    eager = save_checkpoint("llama", tmp_path / "llama")
    code = f"""if True:
        import aotc, ranker, torch
        assert aotc.__file__.startswith({str(release)!r})
        options = dict(cache_dir={str(cache)!r}, target="cpu", level=1, jobs=1)
        aotc.build({str(tmp_path / "llama")!r}, **options)
        calls = [(torch.rand(3, 4), role) for role in ("query", "passage")]
        aotc.build(ranker.Ranker().eval(), calls, **options)
    """
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [release, PINNED]))}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=release, check=True)

    assert [bool(each.artifacts) for each in scan_manifests(Store(cache))[0]] == [True, True]
    assert_as_eager(answers(aotc.load(tmp_path / "llama", cache_dir=cache, device="cpu")), eager)
    module = ranker.Ranker().eval()
    assert_same_calls(aotc.attach(copy.deepcopy(module), cache_dir=cache), module)
