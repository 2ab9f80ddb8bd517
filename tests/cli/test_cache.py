import json
import time

import pytest

from aotc.cli.cache import parse_age, parse_size
from tests.support.bundles import aotc_command
from tests.support.stores import filled, keys_of, set_last_use, sha, snapshot, whole_keys


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "the cache"))
    store = filled(tmp_path / "the cache", "old", "new")
    set_last_use(store, sha("old"), time.time() - 8 * 24 * 3600)
    return store


def test_dir_prints_the_cache_and_does_not_create_it(tmp_path):
    folder = tmp_path / "[red] cache"
    assert aotc_command("cache", "dir", "--cache-dir", folder).stdout == f"{folder}\n"
    printed = aotc_command("cache", "dir", "--cache-dir", folder, "--json").stdout
    assert json.loads(printed) == {"cache_dir": str(folder)}
    assert not folder.exists()


def test_rm_takes_a_prefix_and_says_what_it_freed(store):
    before = sum(map(len, snapshot(store.root).values()))
    result = json.loads(aotc_command("cache", "rm", sha("old")[:6], "--json").stdout)
    assert result["removed"] == [sha("old")]
    assert result["freed_bytes"] == before - sum(map(len, snapshot(store.root).values()))
    assert whole_keys(store) == keys_of("new")


def test_prune_says_what_it_would_do_and_then_does_it(store):
    planned = aotc_command("cache", "prune", "--older-than", "7d", "--dry-run").stdout
    assert planned.startswith(f"would remove {sha('old')[:12]}\nWould free ")
    assert len(store.keys()) == 2
    done = aotc_command("cache", "prune", "--older-than", "7d").stdout
    assert done == planned.replace("would remove", "removed").replace("Would free", "Freed")
    assert "(1 bundle, 1 object), leaving 1 bundle" in done
    assert aotc_command("cache", "prune", "--max-size", "1kB").exit_code == 0
    assert store.keys() == []


@pytest.mark.parametrize("command", [("prune", "--max-size", "0"), ("rm", "abc")])
def test_a_folder_that_is_no_cache_is_refused(tmp_path, command):
    (tmp_path / "notes.txt").write_text("mine")
    result = aotc_command("cache", *command, "--cache-dir", tmp_path)
    assert result.exit_code == 1
    assert "is not an aotc cache" in result.stderr and "hint:" in result.stderr
    assert snapshot(tmp_path) == {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        *(("--older-than", age) for age in ("7", "", "-1d", "1M", "1 month", "nan", "d")),
        *(("--max-size", size) for size in ("", "-1", "1,5GB", "10 bananas", "inf", "9" * 400)),
    ],
    ids=lambda text: text[:12],
)
def test_an_unclear_age_or_size_removes_nothing(store, flag, value):
    result = aotc_command("cache", "prune", f"{flag}={value}")
    assert result.exit_code == 2 and flag in result.stderr
    assert len(store.keys()) == 2


def test_ages_and_sizes_are_read_as_people_type_them():
    assert [parse_age(text) for text in ("7d", " 7 Days", "1W", "168h")] == [604800] * 4
    assert [parse_age(text) for text in ("0", "90s", "1.5m")] == [0, 90, 90]
    assert [parse_size(text) for text in ("10GB", "10 gb", "10G", "0.01TB")] == [10**10] * 4
    assert [parse_size(text) for text in ("1GiB", "1024Mi", "1073741824")] == [2**30] * 3
