"""kill -9, Ctrl-C and a full disk, at every change that each operation makes to the disk."""

import errno
import itertools
import os
import resource
import shutil
import signal

import pytest

from cache_store import Store, StoreError
from cache_store.archive import export_archive, import_archives
from cache_store.prune import prune, remove
from cache_store.pull import pull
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
    whole_keys,
)

REPORTED, UNREACHED = 10, 11

# Each starts from a cache that holds "kept" and "old", and ends with these bundles.
OPERATIONS = {
    "publish": (lambda store, source: publish(store, "new"), ("kept", "old", "new")),
    "import": (lambda store, source: import_archives(store, [source / "new.tar"]), ("kept", "old", "new")),
    "pull": (lambda store, source: pull(store, str(source / "remote")), ("kept", "old", "new")),
    "prune": (lambda store, source: prune(store, older_than=3600), ("kept",)),
    "rm": (lambda store, source: remove(store, keys_of("old") & set(store.keys())), ("kept",)),
}


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)


FAULTS = {
    "kill": (forks.kill_self, forks.DISK_CALLS, {-signal.SIGKILL}),
    "ctrl-c": (press_ctrl_c, ("write", "fsync", "replace"), {REPORTED}),
    "full disk": (fill_disk, ("write", "fsync", "replace"), {REPORTED}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    filled(folder / "start", "kept", "old")
    export_archive(filled(folder / "remote", "new"), [], folder / "new.tar")
    return folder


def run_with_fault(work, step, fault, calls):
    def child():
        seen = forks.fail_at(step, fault, calls)
        try:
            work()
        except KeyboardInterrupt:
            return REPORTED
        except StoreError as error:
            assert "No space left" in error.message and "free some space" in error.hint
            return REPORTED
        return UNREACHED if len(seen) <= step else 0

    return forks.finish(forks.start(child))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_nothing_half_written_shows_and_the_next_run_finishes(tmp_path, source, operation, fault):
    run, names = OPERATIONS[operation]
    inject, calls, statuses = FAULTS[fault]
    before, after = keys_of("kept", "old"), keys_of(*names)
    states = []
    for step in itertools.count():
        store = Store(shutil.copytree(source / "start", tmp_path / str(step)))
        os.utime(store.root / "bundles" / sha("kept") / "manifest.json")
        set_last_use(store, sha("old"), 0)
        status = run_with_fault(lambda store=store: run(store, source), step, inject, calls)
        if status == UNREACHED:
            break
        assert status in statuses, step
        states.append(whole_keys(store))
        assert states[-1] in (before, after), step
        assert all(sha((store.root / name).read_bytes()) in name for name in objects_in(store)), step

        if states[-1] == before:
            set_last_use(store, sha("old"), 0)
        run(store, source)
        prune(store)
        assert whole_keys(store) == after, step
        assert objects_in(store) == set(map(object_name, ("shared", *names))), step
        assert list((store.root / "staging").iterdir()) == [], step
    assert before in states and after in states


def test_a_kill_while_the_cache_is_created_leaves_one_that_works(tmp_path):
    for step in itertools.count():
        store = Store(tmp_path / str(step))
        status = run_with_fault(
            lambda store=store: publish(store, "a", []), step, forks.kill_self, forks.DISK_CALLS
        )
        publish(store, "a", [])
        assert whole_keys(store) == keys_of("a") and (store.root / "CACHEDIR.TAG").exists(), step
        assert list((store.root / "staging").iterdir()) == [], step
        if status == UNREACHED:
            break


def test_every_file_is_synced_before_it_shows(tmp_path, monkeypatch):
    synced, shown = set(), []
    fsync, replace = os.fsync, os.replace

    def record_sync(descriptor):
        synced.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        fsync(descriptor)

    def record_rename(old, new):
        shown.append(os.path.realpath(old) in synced)
        replace(old, new)

    store = filled(tmp_path, "first")
    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(
        os, "replace", lambda old, new: (record_rename if old.exists() else replace)(old, new)
    )
    publish(store, "a")
    assert shown and all(shown)
    assert str(tmp_path.resolve() / "bundles") in synced


def test_a_write_that_the_kernel_cuts_short_keeps_the_cache_and_the_old_archive(tmp_path):
    store = filled(tmp_path / "cache", "a")
    (tmp_path / "a.tar").write_text("the old archive")

    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(code("b")) - 1,) * 2)
        with pytest.raises(StoreError, match="cannot write"):
            publish(store, "b", ["b"])
        with pytest.raises(StoreError, match="cannot write"):
            export_archive(store, [], tmp_path / "a.tar")

    assert forks.finish(forks.start(child)) == 0
    assert whole_keys(store) == keys_of("a")
    assert object_name("b") not in objects_in(store)
    assert sorted(os.listdir(tmp_path)) == ["a.tar", "cache"]
    assert (tmp_path / "a.tar").read_text() == "the old archive"
