import json
import os
import time

import pytest

from cache_store import Store, StoreError, open_writer
from cache_store.prune import prune, remove
from tests.support import forks
from tests.support.stores import (
    code,
    filled,
    keys_of,
    object_name,
    objects_in,
    publish,
    set_last_use,
    sha,
    snapshot,
    whole_keys,
)

DAY = 24 * 3600


@pytest.fixture
def store(tmp_path):
    """Bundles that were last used 30, 20 and 10 days ago."""
    store = filled(tmp_path / "cache", "old", "mid", "new")
    for name, days in (("old", 30), ("mid", 20), ("new", 10)):
        set_last_use(store, sha(name), time.time() - days * DAY)
    return store


def disk_bytes(store):
    files = (path for path in store.root.rglob("*") if path.is_file())
    return sum(path.stat().st_size for path in files if path.parent.name not in ("locks", store.root.name))


def test_rm_frees_what_only_that_bundle_needed(store):
    with open_writer(store) as writer:
        unfinished = writer.add_object(code("unfinished"), ".so")
    before = disk_bytes(store)
    freed = remove(store, [sha("mid")[:8]])
    assert whole_keys(store) == keys_of("old", "new")
    assert objects_in(store) == {unfinished, *map(object_name, ("shared", "old", "new"))}
    assert (freed.keys, freed.objects) == ((sha("mid"),), 1)
    assert (freed.bytes, freed.kept_bytes) == (before - disk_bytes(store), disk_bytes(store))


def test_rm_with_one_unknown_key_removes_nothing(store):
    with pytest.raises(StoreError, match="no bundle"):
        remove(store, [sha("old"), sha("unknown")])
    assert len(whole_keys(store)) == 3


def test_prune_by_age(store):
    prune(store, older_than=15 * DAY)
    assert whole_keys(store) == keys_of("new")
    assert objects_in(store) == {object_name("shared"), object_name("new")}


def test_a_plan_that_was_read_counts_as_a_use_and_a_manifest_does_not(store):
    for name, file in (("old", "rank_0/backbone.json"), ("mid", "manifest.json")):
        os.utime(store.root / "bundles" / sha(name) / file, (time.time(), time.time() - 30 * DAY))
    prune(store, older_than=DAY)
    assert whole_keys(store) == keys_of("old")


def test_prune_by_size_removes_the_oldest_and_no_more(store):
    assert prune(store, max_size=disk_bytes(store)).keys == ()
    assert prune(store, max_size=disk_bytes(store) - 1).keys == (sha("old"),)
    assert prune(store, max_size=0).keys == (sha("mid"), sha("new"))
    assert disk_bytes(store) == 0


def test_a_dry_run_predicts_the_prune_and_changes_nothing(store):
    before = disk_bytes(store)
    predicted = prune(store, older_than=15 * DAY, dry_run=True)
    assert disk_bytes(store) == before
    assert prune(store, older_than=15 * DAY) == predicted
    assert predicted.bytes == before - disk_bytes(store)


def test_prune_spares_what_a_live_build_added_found_or_published(store):
    with open_writer(store) as writer:
        added = writer.add_object(code("added"), ".so")
        found, _ = writer.find_action(sha("compile old"))
        (writer.scratch / "work.cpp").write_text("x")
        prune(store, max_size=0)
        assert (store.keys(), objects_in(store)) == ([], {added, found})
        assert (writer.scratch / "work.cpp").exists()
        writer.publish(sha("next"), {}, {}, [added, found])
        prune(store, max_size=0)
    assert whole_keys(store) == keys_of("next")


def test_a_killed_build_keeps_nothing_from_prune(store):
    def build():
        with open_writer(store) as writer:
            writer.add_object(code("added"), ".so")
            (writer.scratch / "work.cpp").write_text("x")
            forks.kill_self()

    forks.finish(forks.start(build))
    assert prune(store).objects == 1
    assert list((store.root / "staging").iterdir()) == []
    assert len(whole_keys(store)) == 3


def test_a_server_keeps_reading_what_prune_removed(store):
    with store.open_file(store.read(sha("old")), object_name("old")) as file:
        prune(store, max_size=0)
        assert (objects_in(store), file.read()) == (set(), code("old"))


def test_builds_and_prunes_run_side_by_side(store):
    def build(number):
        for round in range(15):
            with open_writer(store) as writer:
                objects = [writer.add_object(code(part), ".so") for part in ("shared", round % 3)]
                bundle = writer.publish(sha(f"{number} {round % 2}"), {}, {"plan.json": b"{}"}, objects)
                assert store.verify(bundle.key) == []

    builders = [forks.start(lambda number=number: build(number)) for number in range(3)]
    statuses = []
    while builders:
        prune(store, max_size=0)
        time.sleep(0.01)
        pid, status = os.waitpid(builders[-1], os.WNOHANG)
        if pid:
            builders.pop()
            statuses.append(status)
    assert statuses == [0, 0, 0]


def test_prune_keeps_the_objects_of_a_bundle_in_a_newer_format(store):
    manifest = store.root / "bundles" / sha("old") / "manifest.json"
    manifest.write_text(json.dumps({"format": 2, "needs": [object_name("old")]}))
    assert prune(store).bytes == 0
    assert remove(store, [sha("old")]).objects == 1


@pytest.mark.parametrize(
    "clean", [lambda store: prune(store, max_size=0), lambda store: remove(store, ["a"])]
)
def test_a_folder_that_is_no_cache_is_refused_untouched(tmp_path, clean):
    (tmp_path / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n# another tool's\n")
    (tmp_path / "bundles" / ("a" * 64)).mkdir(parents=True)
    (tmp_path / "bundles" / ("a" * 64) / "manifest.json").write_text("{}")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(StoreError, match="not an aotc cache"):
        clean(Store(tmp_path))
    assert set(tmp_path.rglob("*")) == before


def test_only_aotcs_own_files_are_ever_deleted(tmp_path):
    root, outside = tmp_path / "project", tmp_path / "outside"
    mine = [
        "notes.txt",
        "bundles/app.js",
        f"objects/ab/{'c' * 38}",
        "actions/ci.yml",
        "staging/site/a",
        "locks/a",
    ]
    for path in [*(root / name for name in mine), outside / "data"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    store = Store(root)
    publish(store, "a")
    (root / "bundles" / sha("link")).symlink_to(outside)
    (root / "bundles" / sha("a") / "link").symlink_to(outside)
    prune(store, max_size=0)
    assert store.keys() == []
    assert set(snapshot(root)) - {"bundles/CACHEDIR.TAG", "locks/aotc.lock"} == set(mine)
    assert snapshot(outside) == {"data": b"mine"}
