"""Push and pull with a folder, a web server and an S3 server, all on this machine."""

import contextlib
import functools
import http.server
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from cache_store import Store, StoreError, remote, transport
from cache_store.prune import remove
from cache_store.pull import pull
from cache_store.push import push
from tests.support.stores import code, filled, keys_of, object_name, objects_in, publish, sha, whole_keys

ACCESS_KEY, SECRET = "test-key", "test-secret"


@dataclass
class Place:
    url: str
    folder: Path  # where its files lie

    def overwrite(self, name, data):
        if self.url.startswith("s3://"):  # the server would not notice a change behind its back
            remote.open_remote(self.url).upload(name, data)
        else:
            (self.folder / name).write_bytes(data)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if not shutil.which("rclone"):
        pytest.skip("the S3 tests need rclone on PATH")
    folder = tmp_path_factory.mktemp("s3")
    (folder / "data" / "bucket").mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["rclone", "serve", "s3", folder / "data", "--addr", f"127.0.0.1:{port}"]
    command += ["--auth-key", f"{ACCESS_KEY},{SECRET}"]
    command += ["--config", "", "--cache-dir", folder / "cache", "--log-file", folder / "log"]
    with subprocess.Popen(command) as server:
        try:
            while "Starting s3 server" not in (
                (folder / "log").read_text() if (folder / "log").exists() else ""
            ):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield Place(f"http://127.0.0.1:{port}", folder / "data" / "bucket")
        finally:
            server.kill()


def use_s3_server(url, monkeypatch):
    settings = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def bucket(s3_server, loopback_only, monkeypatch, tmp_path):
    use_s3_server(s3_server.url, monkeypatch)
    return Place(f"s3://bucket/{tmp_path.name}/", s3_server.folder / tmp_path.name)


@pytest.fixture
def folder(tmp_path):
    return Place(str(tmp_path / "the remote"), tmp_path / "the remote")


@pytest.fixture(params=["folder", "bucket"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def origin(tmp_path):
    return filled(tmp_path / "origin", "a", "b")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "cache")


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, after playing the faults that are queued for a path."""

    def do_GET(self):
        self.server.requests.append(self.path)
        faults = self.server.faults.get(self.path[1:])
        fault = faults.pop(0) if faults else None
        if fault == "cut":
            self.send_response(200)
            self.send_header("Content-Length", "500")
            self.end_headers()
            self.wfile.write(b"code")
        elif isinstance(fault, str):
            self.send_response(302)
            self.send_header("Location", fault)
            self.end_headers()
        elif fault:
            self.send_error(fault)
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(origin, folder):
    push(origin, folder.url)
    handler = functools.partial(Handler, directory=folder.folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.faults, server.url = [], {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def index_of(place):
    return set(json.loads((place.folder / "index.json").read_text())["aotc_bundles"])


def test_push_and_pull_move_only_what_the_other_side_lacks(origin, place, store):
    assert push(origin, place.url, [sha("a")]).files == 3
    shared = (place.folder / object_name("shared")).stat().st_mtime_ns
    second = push(origin, place.url)
    assert (second.files, second.bytes) == (2, len(code("b")) + len("plan of b"))
    assert (place.folder / object_name("shared")).stat().st_mtime_ns == shared
    assert push(origin, place.url).files == 0

    publish(store, "c")
    progress = []
    pull(store, place.url, progress=lambda done, total: progress.append((done, total)))
    assert progress == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert whole_keys(store) == keys_of("a", "b", "c")
    assert store.read(sha("a")) == origin.read(sha("a"))
    assert store.read_action(sha("compile b")) == (object_name("b"), {"part": "b"})
    assert pull(store, place.url).files == 0


def test_a_remote_is_itself_a_cache_with_an_index(origin, place):
    push(origin, place.url)
    assert whole_keys(Store(place.folder)) == index_of(place) == keys_of("a", "b")


def test_the_remotes_whole_bundle_wins_and_its_damaged_one_is_replaced(origin, place, store):
    theirs = publish(store, "a", plan="their plan")
    push(store, place.url)
    done = push(origin, place.url, [sha("a")])
    assert done.present == (theirs,) and theirs.digest in done.warnings[0]
    place.overwrite(f"bundles/{sha('a')}/rank_0/backbone.json", b"their plam")
    assert push(origin, place.url, [sha("a")]).added == (origin.read(sha("a")),)
    assert whole_keys(Store(place.folder)) == keys_of("a")


def test_pull_refuses_an_altered_object(origin, place, store):
    push(origin, place.url)
    place.overwrite(object_name("b"), code("z"))
    with pytest.raises(StoreError, match=f"{object_name('b')} in .* does not match"):
        pull(store, place.url)
    assert store.keys() == [] and object_name("b") not in objects_in(store)


def test_a_pinned_pull_takes_that_bundle_or_nothing(origin, place, store):
    push(origin, place.url)
    with pytest.raises(StoreError, match="pinned digest"):
        pull(store, place.url, digests=[origin.read(sha("a")).digest, sha("unknown")])
    assert not store.root.exists()
    place.overwrite(f"bundles/{sha('b')}/manifest.json", b'{"format": 2}')
    done = pull(store, place.url, digests=[origin.read(sha("a")).digest])
    assert whole_keys(store) == keys_of("a")
    assert "has format 2" in done.warnings[0]


def test_an_empty_remote_is_an_error(place, store):
    with pytest.raises(StoreError, match="holds no bundles"):
        pull(store, place.url)


def test_shards_that_push_at_once_are_all_indexed(folder, tmp_path):
    shards = [filled(tmp_path / name, name) for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shard: push(shard, folder.url), shards))
    assert whole_keys(Store(folder.folder)) == index_of(folder) == keys_of(*"abcd")


@pytest.mark.parametrize(("before", "rival"), [("manifest.json", "a"), ("index.json", "c")])
def test_a_push_that_another_overtakes_leaves_a_whole_bucket(
    origin, bucket, store, monkeypatch, before, rival
):
    publish(store, rival, plan="the rival's plan")
    upload = remote.Bucket.upload

    def overtaken(self, name, data):
        if name.endswith(before):
            monkeypatch.setattr(remote.Bucket, "upload", upload)
            push(store, bucket.url)
        upload(self, name, data)

    monkeypatch.setattr(remote.Bucket, "upload", overtaken)
    push(origin, bucket.url, [sha("a")])
    assert whole_keys(Store(bucket.folder)) == index_of(bucket) == keys_of("a", rival)


def test_a_push_interrupted_at_any_upload_shows_no_partial_bundle(origin, bucket, tmp_path, monkeypatch):
    upload = remote.Bucket.upload
    shown = []
    for step in range(5):  # two objects, the plan, the manifest and the index
        url, calls = f"{bucket.url}{step}", itertools.count()

        def interrupted(self, name, data, calls=calls, step=step):
            if next(calls) >= step:
                raise KeyboardInterrupt
            upload(self, name, data)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(remote.Bucket, "upload", interrupted)
            push(origin, url, [sha("a")])
        shown.append(remote.open_remote(url).keys())
        assert push(origin, url, [sha("a")]).files == [3, 2, 1, 1, 0][step]
        pull(Store(tmp_path / str(step)), url)
        assert whole_keys(Store(tmp_path / str(step))) == keys_of("a")
    assert shown == [[], [], [], [], [sha("a")]]


def test_a_wrong_secret_or_bucket_is_a_clear_error(origin, bucket, monkeypatch):
    with pytest.raises(StoreError, match=r"s3://absent[\s\S]*check the URL"):
        push(origin, "s3://absent/cache")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(StoreError, match="check the URL and the credentials"):
        push(origin, bucket.url)


class GcsError(Exception):
    code = 401


@pytest.mark.parametrize("error", [GcsError("Invalid Credentials"), OSError("Forbidden: b/bucket/o")])
def test_a_refusal_in_the_form_that_gcsfs_gives_it_is_not_retried(error):
    files = mock.Mock(**{"find.side_effect": error})
    with pytest.raises(StoreError, match="check the URL and the credentials"):
        remote.Bucket("gs://bucket/cache", files).keys()
    assert files.find.call_count == 1


def test_push_does_not_overwrite_an_index_that_is_not_aotcs(origin, folder):
    folder.folder.mkdir()
    (folder.folder / "index.json").write_text('{"pages": []}')
    with pytest.raises(StoreError, match="not a list of aotc bundles"):
        push(origin, folder.url)
    assert os.listdir(folder.folder) == ["index.json"]


def test_a_web_server_is_asked_once_for_each_file_that_is_lacking(site, store):
    publish(store, "a")
    pull(store, site.url + "/?token=x")
    assert whole_keys(store) == keys_of("a", "b")
    names = ["index.json", object_name("b"), f"bundles/{sha('b')}/rank_0/backbone.json"]
    names += [f"bundles/{key}/manifest.json" for key in keys_of("a", "b")]
    assert sorted(site.requests) == sorted(f"/{name}?token=x" for name in names)


def test_errors_and_cut_connections_are_retried(site, store):
    site.faults = {"index.json": [503], object_name("a"): [500, "cut", 429]}
    pull(store, site.url)
    assert whole_keys(store) == keys_of("a", "b")
    assert site.requests.count(f"/{object_name('a')}") == 4


def test_a_pull_that_gave_up_shows_nothing_and_resumes(site, store):
    last = max(map(object_name, ("a", "b", "shared")))
    site.faults = {last: [503] * 4}
    with pytest.raises(StoreError, match="HTTP status 503"):
        pull(store, site.url)
    assert store.keys() == []
    assert pull(store, site.url).files == 3  # that object, and the two plans


def test_a_refusal_is_not_retried_and_shows_no_secret(site, store):
    site.faults = {"index.json?token=secret": [403]}
    with pytest.raises(StoreError, match="HTTP status 403") as caught:
        pull(store, site.url.replace("://", "://user:secret@") + "?token=secret")
    assert len(site.requests) == 1
    assert "secret" not in str(caught.value)


def test_a_bundle_removed_since_the_index_was_written_is_passed_over(site, folder, store):
    remove(Store(folder.folder), [sha("a")])
    pull(store, site.url)
    assert whole_keys(store) == keys_of("b")


@pytest.mark.parametrize(
    ("index", "message"),
    [("<html>", "not a list"), ('{"aotc_bundles": ["../x"]}', "not a list"), (" " * 2**21, "limit of 1 MiB")],
    ids=["html", "path", "huge"],
)
def test_a_bad_index_is_refused(site, folder, store, index, message):
    (folder.folder / "index.json").write_text(index)
    with pytest.raises(StoreError, match=message):
        pull(store, site.url)
    assert site.requests == ["/index.json"]


def test_a_web_server_takes_no_push(site, origin):
    with pytest.raises(StoreError, match="read-only"):
        push(origin, site.url)
    assert site.requests == []


@pytest.mark.parametrize("url", ["", " ", "s3://", "ftp://127.0.0.1/cache", "simplecache::s3://bucket"])
def test_a_url_that_names_no_supported_place_is_refused(url):
    with pytest.raises(StoreError, match="give a folder, or a URL"):
        remote.open_remote(url)


@pytest.mark.parametrize(
    ("url", "protected"),
    [
        ("https://cache.invalid/aotc", True),
        ("http://localhost:8000", True),
        ("http://127.8.9.1", True),
        ("http://[::1]:8000/aotc", True),
        ("http://cache.invalid", False),
        ("http://192.0.2.1", False),
        ("http://localhost.invalid", False),
        ("http://127.0.0.1.invalid", False),
        ("http://127.0.0.1@cache.invalid", False),
    ],
)
def test_only_https_and_this_machine_count_as_protected(url, protected):
    with contextlib.nullcontext() if protected else pytest.raises(StoreError, match="--digest"):
        transport.require_protected(url, "it uses")


def test_a_proxy_takes_a_loopback_url_off_this_machine(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    with pytest.raises(StoreError, match=r"proxy\.invalid"):
        transport.require_protected("http://localhost:8000", "it uses")
    monkeypatch.setenv("no_proxy", "localhost")
    transport.require_protected("http://localhost:8000", "it uses")


@pytest.fixture
def far(monkeypatch):
    """Makes the servers on 127.0.0.1 count as another machine's, unless they are called localhost."""
    monkeypatch.setattr(transport, "is_loopback", lambda host: host == "localhost")


@pytest.mark.parametrize("scheme", ["http", " HTTP"])
def test_plain_http_from_another_machine_needs_a_digest(site, far, origin, store, scheme):
    url = site.url.replace("http://", f"{scheme}://user:secret@")
    with pytest.raises(StoreError, match="--digest") as caught:
        pull(store, url)
    assert site.requests == [] and not store.root.exists() and "secret" not in str(caught.value)
    pull(store, url, digests=[origin.read(sha("a")).digest])
    assert whole_keys(store) == keys_of("a")


def test_a_redirect_to_plain_http_is_followed_only_with_a_digest(site, far, origin, store):
    near = site.url.replace("127.0.0.1", "localhost")
    site.faults = {"index.json": [f"{site.url}/index.json?moved"] * 2 + ["/index.json?near"]}
    with pytest.raises(StoreError, match=r"localhost redirects by plain http to 127\.0\.0\.1"):
        pull(store, near)
    assert site.requests == ["/index.json"]
    pull(store, near, digests=[origin.read(sha("a")).digest])
    pull(store, near)
    assert {"/index.json?moved", "/index.json?near"} <= set(site.requests)
    assert whole_keys(store) == keys_of("a", "b")


def test_an_s3_server_on_plain_http_needs_a_digest_too(site, far, store, monkeypatch):
    use_s3_server(site.url, monkeypatch)
    with pytest.raises(StoreError, match=r"s3://bucket is reached by plain http[\s\S]*--digest"):
        pull(store, "s3://bucket")
    assert site.requests == []


def test_a_missing_library_names_the_package_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(StoreError, match=r"hint: pip install aiohttp$"):
        remote.open_remote("http://127.0.0.1/cache")
