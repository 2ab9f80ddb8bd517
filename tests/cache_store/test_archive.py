import gzip
import json
import random
import tarfile

import pytest

from cache_store import Damaged, Store, StoreError, open_writer
from cache_store.archive import export_archive, import_archives
from tests.support.stores import (
    filled,
    keys_of,
    object_name,
    publish,
    read_tar,
    reseal,
    sha,
    snapshot,
    whole_keys,
    write_tar,
)

MANIFEST = f"bundles/{sha('a')}/manifest.json"
PLAN = f"bundles/{sha('a')}/rank_0/backbone.json"


@pytest.fixture
def origin(tmp_path):
    return filled(tmp_path / "origin", "a", "b")


@pytest.fixture
def archive(origin, tmp_path):
    export_archive(origin, [sha("a")], tmp_path / "a.tar")
    return tmp_path / "a.tar"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


def test_an_archive_holds_only_what_its_bundles_need(archive, origin):
    files = snapshot(origin.root)
    assert read_tar(archive) == {
        name: files[name] for name in (MANIFEST, PLAN, object_name("a"), object_name("shared"))
    }


def test_the_same_bundles_give_the_same_bytes(origin, tmp_path):
    export_archive(origin, [], tmp_path / "one.tar")
    export_archive(
        filled(tmp_path / "other", "c", "b", "a"), [sha("b"), sha("a"), sha("b")], tmp_path / "two.tar"
    )
    assert (tmp_path / "one.tar").read_bytes() == (tmp_path / "two.tar").read_bytes()
    with tarfile.open(tmp_path / "one.tar") as archive:
        assert {(entry.mtime, entry.uid, entry.uname, entry.mode) for entry in archive} == {(0, 0, "", 0o644)}


def test_a_damaged_bundle_is_not_exported(origin, tmp_path):
    (origin.root / object_name("a")).write_text("damaged")
    with pytest.raises(Damaged, match=object_name("a")):
        export_archive(origin, [], tmp_path / "out" / "a.tar")
    assert snapshot(tmp_path / "out") == {}


def test_shards_merge_and_later_builds_reuse_their_artifacts(archive, store, tmp_path):
    export_archive(filled(tmp_path / "shard", "c"), [], tmp_path / "c.tar")
    publish(store, "d")
    done = import_archives(store, [archive, tmp_path / "c.tar", archive])
    assert whole_keys(store) == keys_of("a", "c", "d")
    assert (len(done.added), done.files) == (2, 4)
    with open_writer(store) as writer:
        assert writer.find_action(sha("compile c")) == (object_name("c"), {"part": "c"})


def test_import_keeps_a_whole_bundle_and_repairs_a_damaged_one(archive, origin, store):
    mine = publish(store, "a", plan="my plan")
    done = import_archives(store, [archive])
    assert (done.added, done.present) == ((), (mine,))
    assert mine.digest in done.warnings[0]
    (store.root / PLAN).write_text("damaged")
    assert import_archives(store, [archive]).added == (origin.read(sha("a")),)
    assert whole_keys(store) == keys_of("a")


def test_a_long_path_survives_the_trip(store, tmp_path):
    with open_writer(Store(tmp_path / "origin")) as writer:
        bundle = writer.publish(sha("a"), {}, {f"rank_0/{'p' * 190}.json": b"{}"}, [])
    export_archive(writer.store, [], tmp_path / "a.tar")
    assert import_archives(store, [tmp_path / "a.tar"]).added == (bundle,)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_cache_that_was_packed_and_compressed_by_hand_imports(origin, store, tmp_path, format):
    with tarfile.open(tmp_path / "all.tgz", "w:gz", format=format) as archive:
        archive.add(origin.root, ".")
    import_archives(store, [tmp_path / "all.tgz"])
    assert whole_keys(store) == keys_of("a", "b")


def test_an_unpacked_archive_is_a_cache(archive, store):
    for name, data in read_tar(archive).items():
        (store.root / name).parent.mkdir(parents=True, exist_ok=True)
        (store.root / name).write_bytes(data)
    assert store.is_cache() and whole_keys(store) == keys_of("a")


def test_one_bad_archive_keeps_all_of_them_out(archive, store, tmp_path):
    export_archive(filled(tmp_path / "shard", "c"), [], tmp_path / "c.tar")
    archive.write_bytes(archive.read_bytes().replace(b"plan of a", b"plan of z"))
    with pytest.raises(StoreError, match=f"{PLAN} in .* does not match"):
        import_archives(store, [tmp_path / "c.tar", archive])
    assert set(snapshot(store.root)) <= {"CACHEDIR.TAG", "locks/aotc.lock"}


@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, mtime=0)])
def test_200_truncations_and_flips_are_refused_or_change_nothing(archive, origin, tmp_path, compress):
    original, generator, refused = compress(archive.read_bytes()), random.Random(0), 0
    for case in range(200):
        data, position = bytearray(original), generator.randrange(len(original))
        data[position] ^= 1 << generator.randrange(8)
        archive.write_bytes(data if case % 2 else data[:position])
        store = Store(tmp_path / str(case))
        try:
            import_archives(store, [archive])
        except StoreError:
            refused += 1
            assert store.keys() == []
        else:  # padding, or gzip's own header and trailer
            assert whole_keys(store) and store.read(sha("a")) == origin.read(sha("a"))
    assert refused > 150


def test_a_pin_takes_that_bundle_alone(origin, store, tmp_path):
    export_archive(origin, [], tmp_path / "all.tar")
    import_archives(store, [tmp_path / "all.tar"], [origin.read(sha("b")).digest])
    assert whole_keys(store) == keys_of("b")


def test_a_bundle_altered_with_its_manifest_is_refused_only_when_pinned(archive, origin, store):
    files = read_tar(archive)
    fields = json.loads(files[MANIFEST])
    fields["files"][PLAN] = {"sha256": sha("evil"), "size": 4}
    write_tar(archive, {**files, PLAN: b"evil", MANIFEST: reseal(fields)})
    with pytest.raises(StoreError, match="pinned digest"):
        import_archives(store, [archive], [origin.read(sha("a")).digest])
    assert not store.root.exists()
    assert len(import_archives(store, [archive]).added) == 1


def test_a_pin_is_not_met_by_another_build_under_that_key(archive, origin, store):
    mine = publish(store, "a", plan="my plan")
    with pytest.raises(StoreError, match=r"not the pinned[\s\S]*aotc cache rm"):
        import_archives(store, [archive], [origin.read(sha("a")).digest])
    assert store.read(sha("a")) == mine
