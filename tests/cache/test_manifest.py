import json
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aotc import CorruptArtifact
from aotc.cache.manifest import Identity, bundle_key, parse_manifest, read_manifest, read_program
from aotc.hf.files import open_model
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import Store
from tests.support.bundles import CONFIG, SAVED, flip_bit, layered_program, publish

IDENTITY = Identity("transformers", "tiny", CONFIG, SAVED, {"a": "1"})
OTHER_OPTIONS = {
    "dtype": "float16",
    "tp": 2,
    "pp": 2,
    "batch_sizes": (2,),
    "level": 1,
    "task": "embed",
    "attention": "sdpa",
    "quantize": "int8",
    "lora_rank": 8,
    "cuts": ("a",),
    "no_cuts": ("a",),
    "compilable": ("A",),
    "eager": ("A",),
}


def key(identity=IDENTITY, target="x86-64-v3", torch="2.13.0", **options):
    return bundle_key(identity, Recipe(**{"dtype": "float32", **options}), Target(target), {"torch": torch})


def test_every_input_changes_the_key():
    keys = [key(**{field.name: OTHER_OPTIONS[field.name]}) for field in fields(Recipe)]
    keys += [key(), key(target="sm_90"), key(torch="2.11.0"), key(replace(IDENTITY, sources={"a": "2"}))]
    keys.append(key(replace(IDENTITY, given={**CONFIG, "rms_norm_eps": 1e-6})))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_same_key_however_it_is_saved_or_named(tmp_path, encoding):
    config = {**CONFIG, "rope_theta": 10000, "transformers_version": "4.0", "_name_or_path": str(tmp_path)}
    text = json.dumps(config, indent=4, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert key(replace(IDENTITY, name="other", given=open_model(tmp_path).config)) == key()


def test_another_home_folder_and_hash_seed_give_the_same_key_and_digest(tmp_path):
    here = publish(Store(tmp_path / "here"))
    code = (
        "from cache_store import Store; from tests.support.bundles import publish;"
        "bundle = publish(Store('there')); print(bundle.key, bundle.digest)"
    )
    env = {**os.environ, "HOME": "/nonexistent", "USER": "other", "PYTHONHASHSEED": "77"}
    env["PYTHONPATH"] = str(Path(__file__).parents[2])
    there = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert there.stdout.split() == [here.key, here.digest], there.stderr


NAMES = st.lists(st.text(max_size=8), max_size=3).map(tuple)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=8,
)
CONFIGS = st.dictionaries(st.text(max_size=8), JSON, max_size=4)
RECIPES = st.builds(
    Recipe,
    dtype=st.sampled_from(["float32", "bfloat16"]),
    tp=st.integers(1, 3),
    batch_sizes=st.lists(st.integers(1, 64), max_size=4).map(tuple),
    level=st.integers(0, 3),
    quantize=st.sampled_from([None, "int8"]),
    cuts=NAMES,
    eager=NAMES,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(name=st.text(), config=CONFIGS, saved=CONFIGS, recipe=RECIPES, notes=NAMES)
def test_a_manifest_survives_a_round_trip(tmp_path_factory, name, config, saved, recipe, notes):
    store = Store(tmp_path_factory.mktemp("cache"))
    identity = Identity("transformers", name, config, saved, {"a.b": "0" * 64})
    published = publish(store, identity=identity, target="sm_90", notes=notes, **vars(recipe))
    read = read_manifest(store, published.key)
    assert (read.identity, read.recipe, read.notes) == (identity.recorded(), recipe, notes)
    assert read.key == bundle_key(read.identity, read.recipe, read.target, read.versions)
    assert read_program(store, read, recipe.tp - 1, "backbone") == layered_program(read.artifacts[0], 2)


@pytest.mark.parametrize(
    "field", ["identity", "recipe", "target", "versions", "requires", "programs", "report"]
)
@pytest.mark.parametrize("value", [None, 3, [3]])
def test_a_field_of_the_wrong_type_is_damage(tmp_path, field, value):
    stored = publish(Store(tmp_path)).stored
    with pytest.raises(CorruptArtifact, match=stored.key[:12]):
        parse_manifest(replace(stored, meta={**stored.meta, field: value}))


def module_given(**given):
    return {"identity": {"kind": "module", "name": "Net", "given": given, "saved": {}, "sources": {}}}


@pytest.mark.parametrize(
    "change",
    [
        module_given(asked=0),
        module_given(asked={"calls": None}),
        module_given(parts={"forward": {"at": [1], "facts": {}}}),
        module_given(parts={"forward": {"at": [""]}}),
        {"report": {"notes": 1}},
        {"requires": {"glibc": "9" * 5000}},
    ],
)
def test_an_inner_field_that_a_lookup_reads_is_checked_too(tmp_path, change):
    stored = publish(Store(tmp_path)).stored
    with pytest.raises(CorruptArtifact, match=stored.key[:12]):
        parse_manifest(replace(stored, meta={**stored.meta, **change}))


def test_a_damaged_or_absent_program_is_named(tmp_path):
    store = Store(tmp_path)
    bundle = publish(store)
    flip_bit(tmp_path / "bundles" / bundle.key / "rank_0" / "backbone.json")
    with pytest.raises(CorruptArtifact, match=r"rank_0/backbone\.json"):
        read_program(store, bundle, 0, "backbone")
    with pytest.raises(CorruptArtifact, match="rank 1"):
        read_program(store, bundle, 1, "backbone")
