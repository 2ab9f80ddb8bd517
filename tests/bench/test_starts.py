"""A start is timed as cold only if its files have left memory."""

import mmap
import os
import resource
from pathlib import Path

import pytest

from aotc.bench import starts
from aotc.errors import Error
from aotc.platform import page_cache
from tests.support.disks import can_evict

SIZE = 8 << 20


@pytest.fixture
def shards(tmp_path):
    if not can_evict(tmp_path):
        pytest.skip("this file system keeps its files in memory")
    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        path.write_bytes(os.urandom(SIZE))
    return paths


def test_the_start_and_its_limit_each_read_every_shard_from_the_disk(shards, monkeypatch):
    def start(options, cold):
        cached.extend(map(page_cache.is_cached, shards))
        return len([path.read_bytes() for path in shards]), {}

    cached, before = [], resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    monkeypatch.setattr(starts, "_start", start)
    monkeypatch.setattr(starts, "_START_TORCH", "print('={}')")
    monkeypatch.setattr(starts, "_READ_BYTES", 300_000)
    cold = starts.cold_start({"device": "cpu"}, shards, 2)
    assert cached == [False] * 4 and cold.limit == max(cold.torch_start, cold.reading)
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512 >= 2 * 2 * 2 * SIZE


def test_a_shard_that_is_partly_mapped_is_named_and_not_timed(shards):
    with shards[1].open("rb") as file:
        held = mmap.mmap(file.fileno(), SIZE // 2, offset=SIZE // 2, prot=mmap.PROT_READ)
    with held, pytest.raises(starts.NotEvicted, match="second stays in memory"):
        held.read()
        starts.cold_start({"device": "cpu"}, shards, 1)
    assert page_cache.evict(shards[1])


def test_a_file_with_no_disk_is_not_timed():
    with open(os.memfd_create("weights"), "wb", buffering=0) as file:
        file.write(bytes(SIZE))
        with pytest.raises(starts.NotEvicted, match="stays in memory"):
            starts.cold_start({"device": "cpu"}, [Path(f"/proc/self/fd/{file.fileno()}")], 1)


def test_a_load_that_fails_gives_its_cause(tmp_path):
    with pytest.raises(Error, match=r"config\.json"):
        starts.cold_start({"model": str(tmp_path), "cache_dir": str(tmp_path / "cache")}, [], 1)
