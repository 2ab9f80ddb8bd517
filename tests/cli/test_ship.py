import json

import pytest

from aotc.cache.manifest import Identity
from cache_store import Store
from tests.support import stores
from tests.support.bundles import CONFIG, aotc_command, flip_bit, model_folder, publish
from tests.support.stores import whole_keys

ODD_NAME = "[bold]it's $(wide)\x1b[2J"


@pytest.fixture
def origin(tmp_path):
    return Store(tmp_path / "origin")


@pytest.fixture
def tiny(origin):
    return publish(origin)


@pytest.fixture
def wide(origin):
    config = {**CONFIG, "hidden_size": 128}
    return publish(origin, identity=Identity("transformers", ODD_NAME, config, config, {}), code=b"wide")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("AOTC_CACHE_DIR", str(tmp_path / "the cache"))
    return Store(tmp_path / "the cache")


def test_export_and_import_list_each_bundle_with_its_digest(origin, tiny, wide, store, tmp_path):
    archive = tmp_path / "new folder" / "all.tar"
    exported = json.loads(aotc_command("export", "-o", archive, "--cache-dir", origin.root, "--json").stdout)
    assert (exported["keys"], exported["bytes"]) == (sorted([tiny.key, wide.key]), archive.stat().st_size)
    first = aotc_command("import", archive)
    assert whole_keys(store) == {tiny.key, wide.key}
    assert tiny.digest in first.stdout and "Imported 2 bundles (4 files" in first.stdout
    assert "[bold]it's $(wide)\\x1b[2J" in first.stdout
    assert "[4/4] files" in first.stderr
    assert "Imported 0 bundles (0 files, 0 bytes); 2 already there." in aotc_command("import", archive).stdout


def test_an_imported_bundle_is_a_hit(origin, tiny, wide, store, tmp_path):
    aotc_command("export", tiny.key[:8], "-o", tmp_path / "a.tar", "--cache-dir", origin.root)
    explain = ("explain", "--model", model_folder(tmp_path / "tiny"), "--target", "cpu")
    assert aotc_command(*explain).exit_code == 1
    aotc_command("import", tmp_path / "a.tar")
    assert aotc_command(*explain).exit_code == 0
    assert store.keys() == [tiny.key]


@pytest.mark.parametrize("command", ["import", "pull"])
def test_digests_pin_what_is_taken(origin, tiny, wide, store, tmp_path, command):
    aotc_command("export", "-o", tmp_path / "a.tar", "--cache-dir", origin.root)
    source = tmp_path / "a.tar" if command == "import" else origin.root
    assert aotc_command(command, source, "--digest", tiny.digest[:12]).exit_code == 2
    assert aotc_command(command, source, "--digest", "").exit_code == 2
    assert aotc_command(command, source, "--digest", tiny.digest, "--digest", "0" * 64).exit_code == 1
    assert store.keys() == []
    assert aotc_command(command, source, "--digest", f"sha256:{tiny.digest.upper()}\n").exit_code == 0
    assert store.keys() == [tiny.key]


def test_pull_takes_every_bundle_of_one_model(origin, tiny, wide, store, tmp_path):
    for_gpu = publish(origin, target="sm_90")
    stores.publish(origin, "of another release")
    remote = (tmp_path / "the remote").as_uri()
    assert "Pushed 4 bundles" in aotc_command("push", remote, "--cache-dir", origin.root).stdout

    other = model_folder(tmp_path / "other", {**CONFIG, "hidden_size": 32})
    result = aotc_command("pull", remote, "--model", other)
    assert result.exit_code == 1 and "none is for other" in result.stderr
    result = aotc_command("pull", remote, "--model", model_folder(tmp_path / "a fine-tune"), "--json")
    assert {row["target"] for row in json.loads(result.stdout)["bundles"]} == {tiny.target.name, "sm_90"}
    assert whole_keys(store) == {tiny.key, for_gpu.key}


def test_push_names_a_damaged_file_and_sends_no_bundle(origin, tiny, tmp_path):
    (artifact,) = origin.root.glob("objects/*/*.so")
    flip_bit(artifact)
    result = aotc_command("push", tmp_path / "remote", "--cache-dir", origin.root)
    assert result.exit_code == 1 and str(artifact) in result.stderr
    assert Store(tmp_path / "remote").keys() == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("import", "absent.tar"), "absent.tar is missing"),
        (("import", "."), "not a regular file"),
        (("import", "page.tar"), "is not a tar file"),
        (("export", "-o", "a.tar"), "holds no bundles"),
        (("export", "-o", ".", "--cache-dir", "origin"), "not a regular file"),
        (("export", "ffff", "-o", "a.tar", "--cache-dir", "origin"), "no bundle in"),
        (("pull", "absent"), "holds no bundles"),
    ],
)
def test_a_mistake_gets_one_sentence_and_a_hint(tiny, store, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.tar").write_text("<html>Not Found</html>" * 100)
    result = aotc_command(*words)
    error, hint = result.stderr.splitlines()[-2:]
    assert (result.exit_code, result.stdout) == (1, "")
    assert error.startswith("error: ") and message in error and hint.startswith("hint: ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["origin", "page.tar"]


def test_pull_takes_a_modules_bundles_by_name_with_no_source(origin, tiny, store):
    ranker = publish(origin, identity=Identity("module", "ranker.py:example", {"class": "Ranker"}, {}, {}))
    result = aotc_command("pull", origin.root, "--model", "ranker.py:other")
    assert result.exit_code == 1 and "none is for ranker.py:other" in result.stderr
    assert aotc_command("pull", origin.root, "--model", "src/ranker.py:example").exit_code == 0
    assert store.keys() == [ranker.key]
