import errno
import fcntl
import json
import os
import random
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_store import Damaged, FileEntry, NewerFormat, Store, StoreError, open_writer
from tests.support import forks
from tests.support.stores import code, filled, keys_of, object_name, publish, sha, snapshot, whole_keys


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


def test_a_published_bundle_reads_back(store):
    bundle = publish(store, "a")
    plan = f"bundles/{sha('a')}/rank_0/backbone.json"
    assert store.read(bundle.key) == bundle
    assert bundle.meta == {"name": "a"}
    assert bundle.digest == sha((store.root / "bundles" / bundle.key / "manifest.json").read_bytes())
    assert bundle.files[plan] == FileEntry(sha("plan of a"), 9)
    assert bundle.bytes == 9 + len(code("a")) + len(code("shared"))
    assert store.read_file(bundle, plan) == b"plan of a"
    with store.open_file(bundle, object_name("a")) as file:
        assert file.read() == code("a")


def test_a_digest_does_not_depend_on_the_cache_or_on_the_order_of_work(tmp_path):
    first = publish(filled(tmp_path / "one", "other"), "a", ["x", "y"])
    assert publish(Store(tmp_path / "two"), "a", ["y", "x"]).digest == first.digest


def test_a_missing_cache_reads_as_empty_and_is_not_created(store):
    assert (store.keys(), store.scan(), store.is_cache()) == ([], ([], []), False)
    assert not store.root.exists()


def test_a_moved_cache_is_read_through_a_link_with_no_write(tmp_path):
    filled(tmp_path / "first", "a")
    moved = (tmp_path / "first").rename(tmp_path / "caché with spaces")
    shutil.rmtree(moved / "locks")
    (tmp_path / "link").symlink_to(moved)

    def times():
        return {path: path.stat().st_mtime_ns for path in [moved, *moved.rglob("*")]}

    before = times()
    assert whole_keys(Store(tmp_path / "link")) == keys_of("a")
    assert times() == before


def test_importing_the_store_loads_no_locking_or_network_library():
    script = "import sys, cache_store; print({'filelock', 'fsspec', 'torch', 'aotc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077])
def test_the_umask_alone_decides_who_may_read(store, tmp_path, umask):
    private = tmp_path / "private.so"
    private.touch(mode=0o600)
    before = os.umask(umask)
    try:
        publish(store, "a")
        with open_writer(store) as writer:
            writer.add_object(private, ".so")
    finally:
        os.umask(before)
    for path in store.root.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_a_prefix_must_name_one_key(store):
    with open_writer(store) as writer:
        for key in ("ab" + "0" * 62, "ac" + "0" * 62):
            writer.publish(key, {}, {}, [])
    assert store.resolve(" AB ") == "ab" + "0" * 62
    for prefix, message in (
        ("a", "2 keys start"),
        ("b", "no bundle"),
        ("", "no bundle"),
        ("..", "no bundle"),
    ):
        with pytest.raises(StoreError, match=message):
            store.resolve(prefix)


def test_the_whole_bundle_that_is_there_wins(store):
    first = publish(store, "a")
    assert publish(store, "a", plan="another plan") == first


def test_200_truncations_flips_and_deletions_are_named_and_repaired(store):
    bundle = publish(store, "a")
    names = [*bundle.files, f"bundles/{bundle.key}/manifest.json"]
    generator = random.Random(0)
    for _ in range(200):
        path = store.root / generator.choice(names)
        data = bytearray(path.read_bytes())
        position, kind = generator.randrange(len(data)), generator.random()
        if kind < 0.5:
            data[position] ^= 1 << generator.randrange(8)
            path.write_bytes(data)
        elif kind < 0.9:
            path.write_bytes(data[:position])
        else:
            path.unlink()
        assert [(problem.key, problem.path) for problem in store.verify(bundle.key)] == [(bundle.key, path)]
        assert publish(store, "a") == bundle
        assert store.verify(bundle.key) == []


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/zero", path)])
def test_a_special_file_in_an_objects_place_is_damage_and_no_hang(store, make):
    bundle = publish(store, "a")
    (store.root / object_name("a")).unlink()
    make(store.root / object_name("a"))
    with pytest.raises(Damaged, match="not a regular file"):
        store.read_file(bundle, object_name("a"))
    publish(store, "a")
    assert store.verify(bundle.key) == []


def test_a_repair_leaves_the_old_file_to_those_who_have_it_open(store):
    publish(store, "a")
    path = store.root / object_name("a")
    path.write_bytes(b"damaged")
    with open(path, "rb") as old:
        publish(store, "a")
        assert (old.read(), path.read_bytes()) == (b"damaged", code("a"))


def test_a_newer_format_says_to_upgrade_and_hides_no_other_bundle(tmp_path):
    store = filled(tmp_path, "a", "b")
    (store.root / "bundles" / sha("a") / "manifest.json").write_text(json.dumps({"format": 2}))
    (bundle,), (problem,) = store.scan()
    assert bundle.key == sha("b")
    assert isinstance(problem, NewerFormat)
    assert "has format 2" in problem.message and "upgrade" in problem.hint


def test_a_bit_that_flips_in_the_format_is_damage_and_no_newer_format(store):
    path = store.root / "bundles" / publish(store, "a").key / "manifest.json"
    path.write_bytes(path.read_bytes().replace(b'"format": 1', b'"format": 3'))
    (problem,) = store.verify(sha("a"))
    assert type(problem) is Damaged and "checksum" in problem.message


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_read_and_refuses_writers(store, monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    publish(store, "a")
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(StoreError, match=r"cannot lock[\s\S]*where flock works"):
        publish(store, "b")
    assert whole_keys(store) == keys_of("a")


@pytest.mark.parametrize("damage", ["record", "object"])
def test_an_action_is_found_only_while_it_and_its_object_are_whole(store, damage):
    publish(store, "a")
    action = sha("compile a")
    with open_writer(store) as writer:
        assert writer.find_action(action) == (object_name("a"), {"part": "a"})
        path = store.root / (object_name("a") if damage == "object" else f"actions/{action[:2]}/{action}")
        path.write_bytes(path.read_bytes().replace(b'"a"', b'"b"').replace(b"code", b"node"))
        assert writer.find_action(action) is None


def test_an_action_lock_excludes_threads_and_can_be_released_by_another(store):
    with open_writer(store) as writer, ThreadPoolExecutor(1) as pool:
        lock = writer.lock_action(sha("x"))
        assert pool.submit(lock.__enter__).result() is True
        with writer.lock_action(sha("x"), blocking=False) as taken:
            assert taken is False
        lock.__exit__(None, None, None)
        with writer.lock_action(sha("x"), blocking=False) as taken:
            assert taken is True


@pytest.mark.parametrize("document", ["../x", "/etc/x", "manifest.json", "manifest.json/x", "a//b", ""])
def test_a_document_cannot_be_published_under_any_path(store, document):
    with open_writer(store) as writer, pytest.raises(StoreError, match="the manifest of bundle"):
        writer.publish(sha("a"), {}, {document: b"x"}, [])
    assert store.keys() == []


def test_a_bundle_cannot_be_published_without_its_objects(store):
    with open_writer(store) as writer, pytest.raises(StoreError, match="missing or damaged"):
        writer.publish(sha("a"), {}, {}, [object_name("a")])


def test_a_file_in_the_caches_place_is_a_clear_error(store):
    store.root.write_text("mine")
    with pytest.raises(StoreError, match="cannot write to"):
        publish(store, "a")
    assert store.root.read_text() == "mine"


def test_a_folder_with_other_things_is_not_hidden_from_backups(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert filled(tmp_path, "a").is_tagged()
    assert "CACHEDIR.TAG" not in snapshot(tmp_path)
    assert "CACHEDIR.TAG" in snapshot(filled(tmp_path / "new", "a").root)


def test_eight_builds_at_once_all_succeed_and_compile_each_artifact_once(store, tmp_path):
    log = tmp_path / "compiled"

    def build(number):
        with open_writer(store) as writer:
            objects = []
            for part in range(number % 4, number % 4 + 6):
                action = sha(f"compile {part}")
                with writer.lock_action(action):
                    if writer.find_action(action) is None:
                        with open(log, "a") as file:
                            file.write(f"{part}\n")
                        writer.record_action(action, writer.add_object(code(part), ".so"), {})
                objects.append(writer.find_action(action)[0])
            bundle = writer.publish(sha(str(number % 4)), {}, {"plan.json": b"%d" % number}, objects)
        (tmp_path / f"digest{number}").write_text(bundle.digest)

    children = [forks.start(lambda number=number: build(number)) for number in range(8)]
    assert [forks.finish(child) for child in children] == [0] * 8
    assert sorted(map(int, log.read_text().split())) == list(range(9))
    assert whole_keys(store) == keys_of(*"0123")
    for number in range(8):
        assert (tmp_path / f"digest{number}").read_text() == store.read(sha(str(number % 4))).digest
    assert list((store.root / "staging").iterdir()) == []
