"""What a bundle holds depends neither on the names of classes nor on fields at their default."""

from dataclasses import dataclass, field, fields, make_dataclass, replace

import pytest

from aotc import CacheMiss, CorruptArtifact
from aotc.cache import manifest
from aotc.cache.manifest import Identity, bundle_key, parse_manifest, read_manifest
from aotc.compiler.backend.jobs import PieceJob, describe
from aotc.ir import codec, plan
from aotc.ir.specs.kernels import kernel_key
from aotc.platform.target import Target
from aotc.recipes.recipe import Recipe
from cache_store import Store
from tests.support.bundles import CONFIG, SAVED, layered_program, publish


def later(cls):
    """The class as a later release might have it: renamed, and with more fields."""
    added = [("extra", int, 7), ("extras", dict[str, int], field(default_factory=dict))]
    return make_dataclass(f"Later{cls.__name__}", added, bases=(cls,), frozen=True)


@dataclass(frozen=True)
class Spec:
    heads: int
    softcap: float = 0.0


def test_plan_records_keep_their_bytes_and_a_piece_its_hash_and_job(monkeypatch):
    program = layered_program("a.so", 2)
    data, (piece,) = codec.dumps(program), program.pieces.values()
    names = codec.digest(piece), describe(PieceJob(piece, {}, ""))
    for tag, cls in list(codec._RECORDS.items()):
        monkeypatch.setitem(codec._RECORDS, tag, later(cls))
        monkeypatch.setitem(codec._TAGS, codec._RECORDS[tag], tag)

    program = codec.loads(data, plan.Program)
    (piece,) = program.pieces.values()
    assert (program.extra, piece.steps[0].extra) == (7, 7)
    assert codec.dumps(program) == data
    assert (codec.digest(piece), describe(PieceJob(piece, {}, ""))) == names
    assert codec.digest(replace(piece, extra=8)) != names[0]


def test_a_layers_spec_keeps_its_kernels_names():
    cls, stored = later(Spec), codec.store_spec("toy", Spec(4, 50))
    assert codec.read_spec(stored, cls) == cls(4, 50)
    keys = [kernel_key("decode", codec.store_spec("toy", each)) for each in (cls(4, 50.0), cls(4, 50, 8))]
    assert keys[0] == kernel_key("decode", stored) != keys[1]


@pytest.mark.parametrize("settings", [{}, {"heads": "4"}, {"heads": 4, "tails": 1}])
def test_settings_that_do_not_fit_a_spec_are_damage(settings):
    with pytest.raises(CorruptArtifact, match="toy"):
        codec.read_spec(replace(codec.store_spec("toy", Spec(4)), settings=settings), Spec)


def test_a_recipe_and_an_identity_keep_their_key_and_their_manifest(tmp_path, monkeypatch):
    store = Store(tmp_path)
    bundle = publish(store, tp=2)
    monkeypatch.setattr(manifest, "Recipe", later(Recipe))
    monkeypatch.setattr(manifest, "Identity", later(Identity))
    read = read_manifest(store, bundle.key)
    assert (read.recipe.tp, read.recipe.extra, read.identity.extra) == (2, 7, 7)
    assert bundle_key(read.identity, read.recipe, read.target, read.versions) == bundle.key


def test_a_new_field_that_is_set_changes_the_key_and_is_a_miss_for_this_release(tmp_path):
    identity, recipe = Identity("transformers", "tiny", CONFIG, SAVED, {}), later(Recipe)("float32")
    keys = {bundle_key(identity, replace(recipe, extra=extra), Target("sm_90"), {}) for extra in (7, 8)}
    assert len(keys) == 2
    stored = publish(Store(tmp_path)).stored
    with pytest.raises(CacheMiss, match=r"later aotc.*extra"):
        parse_manifest(replace(stored, meta={**stored.meta, "recipe": {"dtype": "float32", "extra": 8}}))


def test_the_defaults_of_a_recipe_stay_since_manifests_leave_them_out():
    defaults = {each.name: each.default for each in fields(Recipe) if each.name != "dtype" and each.default}
    assert defaults == {"tp": 1, "pp": 1, "batch_sizes": (1,), "level": 2}
