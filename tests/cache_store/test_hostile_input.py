"""Archives and manifests that were made to escape the cache, or to exhaust the machine."""

import json
import os
import resource
import subprocess
import sys
import tarfile

import pytest

from cache_store import Damaged, Store, StoreError, limits
from cache_store.archive import export_archive, import_archives
from cache_store.pull import pull
from tests.support.stores import filled, object_name, publish, read_tar, reseal, sha, snapshot, write_tar

KEY = sha("a")
MANIFEST = f"bundles/{KEY}/manifest.json"
ENTRY = {"sha256": sha("x"), "size": 1}


@pytest.fixture
def files(tmp_path):
    export_archive(filled(tmp_path / "origin", "a"), [], tmp_path / "a.tar")
    return read_tar(tmp_path / "a.tar")


def entry(name, type=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = type
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def listing(name, record=ENTRY):
    return lambda fields: fields["files"].update({name: record})


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def assert_refused(tmp_path, archive, message):
    before = snapshot(tmp_path)
    with pytest.raises(StoreError, match=message):
        import_archives(Store(tmp_path / "deep" / "cache"), [archive])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (entry("../escaped"), "leads outside"),
        (entry(f"bundles/{KEY}/../../../escaped"), "leads outside"),
        (entry("/escaped"), "leads outside"),
        (entry("../escaped", tarfile.DIRTYPE), "leads outside"),
        (entry("harmless", pax_headers={"path": "../escaped"}), "leads outside"),
        (entry("objects", tarfile.SYMTYPE, linkname=".."), "link or a special"),
        (entry(object_name("b"), tarfile.LNKTYPE, linkname="../secret"), "link or a special"),
        (entry("pipe", tarfile.FIFOTYPE), "link or a special"),
        (entry("device", tarfile.CHRTYPE), "link or a special"),
        (entry("sparse", tarfile.GNUTYPE_SPARSE), "link or a special"),
        (entry("odd", pax_headers={"size": "-512"}), "no valid size"),
        (entry("x" * 2000), "path over the limit"),
        (entry(object_name("a")), "twice"),
        (entry(f"bundles/{sha('b')}/rank_0/backbone.json"), "without its manifest"),
    ],
)
def test_a_hostile_entry_refuses_the_archive(tmp_path, files, extra, message):
    assert_refused(tmp_path, write_tar(tmp_path / "a.tar", files, [extra]), message)


MANIFEST_CHANGES = [
    (listing("../escaped"), "not a path"),
    (listing("/etc/passwd"), "not a path"),
    (listing(f"bundles/{KEY}/../../escaped"), "not a path"),
    (listing(f"bundles/{KEY}/a\n"), "not a path"),
    (listing(f"bundles/{sha('b')}/plan.json"), "not a path"),
    (listing(f"actions/aa/{'a' * 64}"), "not a path"),
    (listing(MANIFEST), "not a path"),
    (listing(f"bundles/{KEY}/rank_0"), "both a file and a folder"),
    (listing(object_name("b")), "digest that is not its name"),
    (listing(f"bundles/{KEY}/x", {**ENTRY, "size": -1}), "no valid digest and size"),
    (listing(f"bundles/{KEY}/x", {**ENTRY, "size": True}), "no valid digest and size"),
    (listing(f"bundles/{KEY}/x", []), "no valid digest and size"),
    (listing(f"bundles/{KEY}/x", {**ENTRY, "size": limits.DOCUMENT_BYTES + 1}), "limit of 256 MiB"),
    (
        lambda fields: fields["files"].update(
            {f"bundles/{KEY}/{n}": {**ENTRY, "size": limits.DOCUMENT_BYTES} for n in range(256)}
        ),
        "limit of 64 GiB",
    ),
    (lambda fields: fields.update(files=dict.fromkeys(map(str, range(20_001)))), "limit of 20,000 files"),
    (lambda fields: fields.update(key=sha("b")), "another key"),
    (lambda fields: fields.update(meta=None), "no `meta`"),
    (lambda fields: fields.update(format="1"), "what format"),
    (lambda fields: fields.update(format=2), "has format 2"),
    (
        lambda fields: fields["actions"].update({"../x": {"object": object_name("a"), "info": {}}}),
        "an action",
    ),
    (lambda fields: fields["actions"].update({KEY: {"object": object_name("b"), "info": {}}}), "an action"),
    (lambda fields: fields["actions"].update({KEY: {"object": "../x", "info": {}}}), "malformed action"),
]


@pytest.mark.parametrize(("change", "message"), MANIFEST_CHANGES)
def test_a_hostile_manifest_is_refused_by_read_import_and_pull(tmp_path, files, change, message):
    fields = json.loads(files[MANIFEST])
    change(fields)
    (tmp_path / "origin" / MANIFEST).write_bytes(reseal(fields))
    with pytest.raises(Damaged, match=message):
        Store(tmp_path / "origin").read(KEY)
    with pytest.raises(StoreError, match=message):
        pull(Store(tmp_path / "cache"), str(tmp_path / "origin"))
    assert not (tmp_path / "cache").exists()
    assert_refused(tmp_path, write_tar(tmp_path / "a.tar", {**files, MANIFEST: reseal(fields)}), message)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"format": ' + b"9" * 9000 + b"}"], ids=len
)
def test_a_manifest_that_is_no_json_object_is_refused(tmp_path, files, data):
    assert_refused(tmp_path, write_tar(tmp_path / "a.tar", {**files, MANIFEST: data}), "JSON|what format")


def test_deep_nesting_does_not_enter_the_cache(tmp_path, files):
    manifest = reseal({**json.loads(files[MANIFEST]), "meta": {"deep": nested(64)}})
    assert_refused(tmp_path, write_tar(tmp_path / "a.tar", {**files, MANIFEST: manifest}), "64 levels")


def test_a_wrong_size_for_an_object_that_is_already_here_is_refused(tmp_path, files):
    fields = json.loads(files[MANIFEST])
    fields["files"][object_name("shared")]["size"] += 1
    (tmp_path / "origin" / MANIFEST).write_bytes(reseal(fields))
    store = Store(tmp_path / "cache")
    publish(store, "b")
    with pytest.raises(StoreError, match="wrong size"):
        pull(store, str(tmp_path / "origin"))
    assert store.keys() == [sha("b")]


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("ARCHIVE_ENTRIES", "entries"),
        ("ARCHIVE_BYTES", "is over the limit"),
        ("TRANSFER_BUNDLES", "bundles"),
        ("TRANSFER_MANIFEST_BYTES", "the manifests in"),
    ],
)
def test_an_archive_past_a_total_is_refused(tmp_path, monkeypatch, limit, message):
    export_archive(filled(tmp_path / "origin", "a", "b"), [], tmp_path / "a.tar")
    monkeypatch.setattr(limits, limit, 1024 if limit.endswith("BYTES") else 1)
    assert_refused(tmp_path, tmp_path / "a.tar", message)


def test_huge_input_is_refused_within_200_mb_of_memory_and_5_seconds_of_cpu(tmp_path):
    huge = 100 * limits.GIB
    headers = [
        entry(object_name("a"), size=huge),
        entry(MANIFEST, size=4 * limits.GIB),
        entry("pax", tarfile.XHDTYPE, size=huge),
        entry("long", tarfile.GNUTYPE_LONGNAME, size=huge),
    ]
    for number, header in enumerate(headers):
        (tmp_path / f"{number}.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT))
        os.truncate(tmp_path / f"{number}.tar", huge + 2048)
    os.truncate(filled(tmp_path / "manifest", "a").root / MANIFEST, huge)
    os.truncate(filled(tmp_path / "object", "a").root / object_name("a"), huge)
    script = f"""
import resource, sys
resource.setrlimit({resource.RLIMIT_AS}, (200 << 20, 200 << 20))
resource.setrlimit({resource.RLIMIT_CPU}, (5, 5))
from pathlib import Path
from cache_store import Store, StoreError, archive, pull
root = Path(sys.argv[1])
for source in sorted(root.iterdir()):
    try:
        if source.is_dir():
            print(Store(source).verify({KEY!r})[0].message)
            pull.pull(Store(root / "cache"), str(source))
        else:
            archive.import_archives(Store(root / "cache"), [source])
    except StoreError as error:
        print(error.message)
"""
    lines = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).splitlines()
    reasons = ["16 GiB", "8 MiB", "16 KiB", "16 KiB", "8 MiB", "8 MiB", f"has {huge} bytes", "is longer than"]
    assert [reason in line for reason, line in zip(reasons, lines, strict=True)] == [True] * 8, lines
