import json
import shlex
import sys

import pytest

from aotc import CacheMiss, CorruptArtifact, UsageError
from aotc.api.subjects import Pretrained
from aotc.cache import lookup
from aotc.cache.lookup import Difference, Query, build_query, is_for_model, look_up
from aotc.cache.manifest import Identity
from aotc.cache.query import find_bundle, one_build
from aotc.cache.source_digests import digest_sources
from aotc.hf.files import open_model
from aotc.platform import host
from aotc.platform.target import Target
from cache_store import Store
from tests.support.bundles import CONFIG, SAVED, built_with, flip_bit, model_folder, publish, republish


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Sets the hardware that lookups see. To begin with it is an AVX2 machine with no GPU."""

    def become(cpu="x86-64-v3", gpu=None):
        monkeypatch.setattr(host, "cpu", lambda: Target(cpu))
        monkeypatch.setattr(host, "gpu", lambda index=None: gpu and Target(gpu))

    become()
    return become


@pytest.fixture
def find(store, tmp_path):
    def find(config=CONFIG, *, folder="tiny", device=None, world=1, key=None, digest=None, **options):
        model = Pretrained.open(model_folder(tmp_path / folder, config))
        wanted = one_build({"model": model.spec, **options}, None)
        return find_bundle(store, model.query(wanted, device, world, key, digest), model.spec)

    return find


def miss(find, *args, **kwargs):
    with pytest.raises(CacheMiss) as caught:
        find(*args, **kwargs)
    return caught.value


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        SAVED,
        dict(reversed(CONFIG.items())),
        {**CONFIG, "rope_theta": 10000},
        {**SAVED, "transformers_version": "9.0", "dtype": "float32", "_name_or_path": "/elsewhere"},
        {**SAVED, "use_cache": False, "eos_token_id": [5, 6], "transformers.js_config": {"a": 1}},
    ],
)
def test_a_config_hits_as_given_or_saved_less_fields_outside_the_graph(store, find, config):
    bundle = publish(store)
    assert find(config, folder="fine-tune").key == bundle.key


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({**CONFIG, "rms_norm_eps": 1e-06}, "config.rms_norm_eps (built 1e-05, here 1e-06)"),
        ({**CONFIG, "rope_theta": 500}, "config.rope_theta (built 10000, here 500)"),
        ({**SAVED, "attention_bias": True}, "config.attention_bias (built false, here true)"),
        ({**CONFIG, "hidden_act": "gelu"}, "config.hidden_act (built not set, here gelu)"),
        ({**CONFIG, "sliding_window": None}, "config.sliding_window (built not set, here none)"),
        (
            {**SAVED, "rope_parameters": {"rope_theta": 5, "rope_type": "default"}},
            "config.rope_parameters.rope_theta (built 10000, here 5)",
        ),
    ],
)
def test_a_changed_field_misses_and_is_the_only_one_named(store, find, config, expected):
    publish(store)
    assert miss(find, config).message.endswith(f"differs in {expected}")


def test_a_config_with_neither_spelling_of_a_field_misses(store, find):
    publish(store)
    assert "rope_theta" in miss(find, {k: v for k, v in CONFIG.items() if k != "rope_theta"}).message


def test_ignored_fields_are_ignored_at_any_depth(store, find):
    nested = {**CONFIG, "text_config": {"size": 4, "dtype": "float16"}}
    bundle = publish(store, identity=Identity("transformers", "tiny", nested, nested, {}))
    assert find({**CONFIG, "text_config": {"size": 4, "_name_or_path": "x"}}).key == bundle.key


def test_the_end_token_counts_for_a_model_that_may_pool_at_it(store, find):
    clip = {"model_type": "clip", "architectures": ["CLIPModel"], "text_config": {"eos_token_id": 2}}
    publish(store, identity=Identity("transformers", "tiny", clip, clip, {}))
    assert "text_config.eos_token_id" in miss(find, {**clip, "text_config": {"eos_token_id": 7}}).message


def test_infinity_matches_the_way_transformers_saves_it(store, find):
    config = {**CONFIG, "limit": [0.0, float("inf")]}
    bundle = publish(store, identity=Identity("transformers", "tiny", config, config, {}))
    assert find({**CONFIG, "limit": [0.0, {"__float__": "Infinity"}]}).key == bundle.key


def test_the_widest_level_that_the_cpu_runs_is_taken(store, find, machine):
    keys = {level: publish(store, target=level).key for level in ("x86-64-v2", "x86-64-v3", "x86-64-v4")}
    for level, key in keys.items():
        machine(level)
        assert find().key == key
    assert find(target="x86-64-v3").key == keys["x86-64-v3"]


@pytest.mark.parametrize("target", ["x86-64-v4", "aarch64", "sm_80"])
def test_a_target_that_cannot_run_here_misses_with_both_sides(store, find, machine, target):
    machine(gpu="sm_90")
    publish(store, target=target)
    assert f"target (built {target}, here sm_90 or x86-64-v3)" in miss(find).message


def test_asking_for_a_target_does_not_make_it_runnable(store, find):
    publish(store, target="x86-64-v4")
    assert "x86-64-v3" in miss(find, target="x86-64-v4").message


def test_a_gpu_bundle_wins_unless_the_device_says_otherwise(store, find, machine):
    machine(gpu="sm_90")
    cpu, gpu = publish(store), publish(store, target="sm_90", dtype="bfloat16", level=0)
    assert (find().key, find(device="cpu").key, find(device="cuda:0").key) == (gpu.key, cpu.key, gpu.key)


def test_asking_for_a_gpu_never_falls_back_to_the_cpu(store, find):
    publish(store)
    assert "no such GPU" in miss(find, device="cuda").message


@pytest.mark.parametrize("package", ["torch", "cuda"])
def test_another_torch_build_misses_with_both_sides(store, find, package):
    bundle = publish(store)
    built_with(store, bundle, **{package: "1.2"})
    assert f"{package} (built 1.2, here {bundle.versions.get(package, 'none')})" in miss(find).message


@pytest.mark.parametrize(
    ("library", "older", "newer"), [("glibc", "2.4", "2.400"), ("libstdc++", "3.4.9", "3.4.400")]
)
def test_a_system_library_must_be_new_enough(store, find, library, older, newer):
    publish(store, requires={library: newer})
    assert f"{library} (built {newer}, here {host.library(library)})" in miss(find).message
    usable = publish(store, requires={library: older}, level=1)
    assert find().key == usable.key


def test_the_highest_level_then_the_most_batch_sizes_is_taken(store, find):
    low = publish(store, level=1, batch_sizes=(1, 2, 4))
    publish(store, batch_sizes=(1,))
    best = publish(store, batch_sizes=(1, 2))
    assert (find().key, find(level=1).key, find(key=low.key[:10]).key) == (best.key, low.key, low.key)


def test_the_newest_transformers_is_taken(store, find):
    built_with(store, publish(store), transformers="5.9.0")
    newest = built_with(store, publish(store, level=1), transformers="5.10.0")
    assert find().key == newest.key


def test_a_load_prefers_checks_then_a_later_release_then_its_own_source(store, find):
    def add(level, checked, **versions):
        bundle = publish(store, level=level, batch_sizes=(len(store.keys()) + 1,))
        report = {"checks": {}} if checked else {}
        return republish(store, bundle, report=report, versions=bundle.versions | versions).key

    assert add(3, False, aotc="99.0") == find().key
    assert add(3, True, aotc="0.1", aotc_source="other") == find().key
    assert add(2, True, aotc_source="other") == find().key
    assert add(1, True) == find().key
    assert add(0, True, aotc="99.0", aotc_source="other") == find().key


def test_a_load_digests_no_source_unless_the_compilers_differ(store, find, monkeypatch):
    publish(store, level=1)
    released = publish(store, level=3)
    republish(store, released, versions={k: v for k, v in released.versions.items() if k != "aotc_source"})
    best = publish(store)
    monkeypatch.setattr(lookup, "compiler_digest", lambda: pytest.fail("the source was read"))
    assert find().key == best.key


def test_a_quantized_bundle_is_taken_only_when_asked_for(store, find):
    small = publish(store, quantize="int8")
    error = miss(find)
    assert "quantize (built int8, here none)" in error.message and 'quantize="int8"' in error.hint
    assert "--quantize" not in shlex.split(error.hint, comments=True)
    for asked in ({"quantize": "int8"}, {"key": small.key[:8]}, {"digest": small.digest}):
        assert find(**asked).key == small.key
    assert "quantize" in miss(find, quantize="none", key=small.key).message
    plain = publish(store, level=0)
    assert (find().key, find(quantize="int8").key) == (plain.key, small.key)


def test_the_hint_offers_a_format_only_if_it_was_asked_for_and_on_any_hardware(store, find, machine):
    publish(store, quantize="fp8", target="sm_90")
    assert "fp8" not in miss(find).hint
    for gpu in (None, "sm_80", "sm_89"):
        machine(gpu=gpu)
        assert "--quantize fp8" in miss(find, quantize="fp8").hint


def test_the_hint_trusts_a_models_code_only_where_the_build_needs_it(store, find):
    known = {**CONFIG, "auto_map": {"AutoModelForCausalLM": "modeling.Net"}}
    assert "--trust-remote-code" not in miss(find, known).hint
    assert "--trust-remote-code" in miss(find, {**known, "model_type": "homemade"}).hint
    publish(store, identity=Identity("transformers", "tiny", known, known, {"./modeling.py": "0" * 64}))
    assert "--trust-remote-code" in miss(find, known, dtype="float16").hint


def test_the_hint_names_the_flag_that_starts_a_bundles_ranks(store, find):
    publish(store, pp=2)
    assert miss(find).hint.endswith("start 2 ranks, with --pp 2 or torchrun")
    publish(store, dtype="float16")
    assert miss(find, world=4, dtype="float16").hint.endswith("one process, without torchrun")


def test_bundles_whose_results_differ_ask_the_caller_to_choose(store, find):
    publish(store)
    half = publish(store, dtype="bfloat16")
    with pytest.raises(UsageError, match="dtype bfloat16 or float32"):
        find()
    assert find(dtype="BF16").key == half.key


def test_attention_is_chosen_at_load(store, find):
    bundle = publish(store)
    assert find(attention="sdpa").key == bundle.key


def test_ranks_must_equal_the_world(store, find):
    bundle = publish(store, tp=2)
    assert find(world=2).key == find(tp=2).key == bundle.key
    assert "ranks (built 2, here 1)" in miss(find).message


def test_a_manifest_altered_with_its_checksum_is_refused_by_a_pin(store, find):
    bundle = publish(store)
    assert find(digest=f"sha256:{bundle.digest.upper()}").key == bundle.key
    republish(store, bundle, report={"altered": True})
    assert find().key == bundle.key
    assert bundle.digest in miss(find, digest=bundle.digest).message
    with pytest.raises(UsageError, match="64"):
        find(digest=bundle.digest[:12])


def test_a_miss_gives_a_build_command_in_which_a_name_stays_text(store, find, tmp_path):
    name = "it's $(a) `b`; [red]"
    error = miss(find, folder=name, tp=2, dtype="bf16", batch_sizes=[8, 1], level=1)
    assert "the cache is empty" in error.message
    assert shlex.split(error.hint) == [
        *["aotc", "build", "--model", str(tmp_path / name), "--tp", "2", "--dtype", "bfloat16"],
        *["--batch-sizes", "1,8", "-O1", "--target", "x86-64-v3", "--cache-dir", str(store.root)],
    ]
    assert not store.root.exists()


def test_a_damaged_manifest_is_reported_unless_another_bundle_serves(store, find):
    flip_bit(store.root / "bundles" / publish(store).key / "manifest.json")
    with pytest.raises(CorruptArtifact, match=r"manifest\.json"):
        find()
    whole = publish(store, level=1)
    assert find().key == whole.key


def test_a_later_plan_format_is_a_miss_that_says_so(store, find):
    republish(store, publish(store), format=99)
    assert "plan format 99" in miss(find).message


def test_a_lookup_reads_each_manifest_once(store, find, monkeypatch):
    keys = [publish(store, batch_sizes=(size,)).key for size in range(1, 6)]
    reads, read = [], store.read
    monkeypatch.setattr(store, "read", lambda key: reads.append(key) or read(key))
    assert find().key == min(keys)
    assert sorted(reads) == sorted(keys)


def test_is_for_model_looks_at_the_config_alone(store, tmp_path):
    stored = publish(store, target="sm_80", tp=4).stored
    assert is_for_model(stored, open_model(model_folder(tmp_path / "a", SAVED)))
    assert not is_for_model(stored, open_model(model_folder(tmp_path / "b", {**CONFIG, "hidden_size": 8})))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """The file of `userland.parts.helper`, whose package must never be imported."""
    path = tmp_path / "code" / "userland" / "parts" / "helper.py"
    path.parent.mkdir(parents=True)
    (path.parents[1] / "__init__.py").write_text("raise SystemExit('imported')")
    path.write_text("SCALE = 2\n")
    monkeypatch.syspath_prepend(tmp_path / "code")
    return path


def fields_that_differ(store, request):
    return [difference.field for _, found in look_up(store, request).refused for difference in found]


def test_a_modules_sources_are_checked_wherever_they_are_present(store, helper):
    identity = Identity("module", "Net", {"scale": (1, 2)}, {}, digest_sources(["userland.parts.helper"]))
    bundle = publish(store, identity=identity)
    load = Query(identity.recorded(), (host.cpu(),))
    build = build_query(identity.recorded(), bundle.recipe, bundle.target)
    helper.write_bytes(b"SCALE = 2\r\n")
    assert look_up(store, load).matches == look_up(store, build).matches == [bundle]
    helper.write_text("SCALE = 3\n")
    assert fields_that_differ(store, load) == ["source of userland.parts.helper"]
    helper.unlink()
    assert look_up(store, load).matches == [bundle]
    assert fields_that_differ(store, build) == ["source of userland.parts.helper"]
    assert "userland" not in sys.modules


def test_a_modules_changed_attribute_is_named(store):
    publish(store, identity=Identity("module", "Net", {"block": {"dtype": "a"}}, {}, {}))
    changed = Query(Identity("module", "Net", {"block": {"dtype": "b"}}, {}, {}), (host.cpu(),))
    assert look_up(store, changed).refused[0][1] == [Difference("block.dtype", "a", "b")]


def test_only_a_build_checks_the_sources_of_transformers(store, helper, find):
    identity = Identity("transformers", "tiny", CONFIG, SAVED, digest_sources(["userland.parts.helper"]))
    bundle = publish(store, identity=identity)
    helper.write_text("SCALE = 3\n")
    assert find().key == bundle.key
    assert not look_up(store, build_query(identity.recorded(), bundle.recipe, bundle.target)).matches


@pytest.mark.parametrize("package", ["aotc", "aotc_source", "torch", "triton", "transformers"])
def test_a_build_needs_the_same_versions(store, package):
    bundle = built_with(store, publish(store, target="sm_90"), **{package: "0.0.1"})
    assert fields_that_differ(store, build_query(bundle.identity, bundle.recipe, bundle.target)) == [package]


def test_a_build_needs_the_very_target(store):
    bundle = publish(store, target="x86-64-v2")
    assert fields_that_differ(store, build_query(bundle.identity, bundle.recipe, host.cpu())) == ["target"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "rms_norm_eps"),
        ("distilbert/distilgpt2", "layer_norm_epsilon"),
    ],
)
def test_a_real_config_that_transformers_saved_again_hits(store, find, tmp_path, name, field):
    from transformers import AutoConfig

    files = open_model(name)
    config = AutoConfig.from_pretrained(files.find("config.json").parent)
    saved = json.loads(config.to_json_string())
    bundle = publish(store, identity=Identity("transformers", name, files.config, saved, {}))
    config.use_cache, config.dtype = False, "float16"
    config.save_pretrained(tmp_path / "once")
    AutoConfig.from_pretrained(tmp_path / "once").save_pretrained(tmp_path / "twice")
    again = open_model(tmp_path / "twice").config
    assert again != files.config
    assert find(again).key == find(files.config).key == bundle.key
    assert miss(find, {**again, field: 0.5}).message.endswith(f"in config.{field} (built 1e-05, here 0.5)")
