"""The places that bundles are pushed to and pulled from: a folder, or S3, GCS and HTTP through fsspec."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from cache_store import disk, layout, limits
from cache_store.errors import Invalid, Missing, StoreError
from cache_store.store import Store
from cache_store.transport import require_protected

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

RETRY_PAUSES = (0.5, 1.0, 2.0)
_SILENCE_SECONDS = 60
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}


class Unreachable(StoreError):
    """A request that failed in a way that may pass."""


class Folder:
    """Another cache on this machine, or on a mounted disk."""

    threads = 1

    def __init__(self, root: Path) -> None:
        self.store = Store(root)
        self.name = str(self.store.root)

    def keys(self) -> list[str]:
        return self.store.keys()

    def read(self, name: str, consume: Callable[[Iterable[bytes]], T]) -> T:
        return consume(disk.read_chunks(self.store.root / name))


class Server:
    """What buckets and web servers share: streamed reads, and retries."""

    threads = 8

    def __init__(self, name: str, fs: "AbstractFileSystem") -> None:
        self.name = name
        self._fs = fs

    def read(self, name: str, consume: Callable[[Iterable[bytes]], T]) -> T:
        """Give a file's content to `consume`, again from its start if the transfer breaks."""
        return _retry(lambda: consume(self._stream(name)))

    def _open(self, name: str) -> BinaryIO:
        raise NotImplementedError

    def _stream(self, name: str) -> Iterator[bytes]:
        with self._request(f"read {name} from"):
            try:
                with self._open(name) as file:
                    while chunk := file.read(disk.CHUNK):
                        yield chunk
            except FileNotFoundError:
                raise Missing from None

    @contextmanager
    def _request(self, action: str) -> Iterator[None]:
        try:
            yield
        except (Invalid, StoreError):
            raise
        except Exception as error:  # each backend has exceptions of its own
            status = getattr(error, "status", None) or getattr(error, "code", None)  # aiohttp's, gcsfs's
            # aiohttp's own text quotes the URL, which may hold a token.
            reason = f"HTTP status {status}" if status else str(error) or type(error).__name__
            message = f"cannot {action} {self.name}: {reason}"
            if _is_final(error, status):
                raise StoreError(message, "check the URL and the credentials") from error
            hint = "check the URL and the network, then run it again: what has arrived is kept"
            raise Unreachable(message, hint) from error


class Website(Server):
    """A pushed folder or bucket behind a web server, which cannot list or write."""

    def __init__(self, url: str, fs: "AbstractFileSystem") -> None:
        self._url = urlsplit(url)
        host = self._url.netloc.rpartition("@")[2]
        super().__init__(f"{self._url.scheme}://{host}{self._url.path}", fs)

    def keys(self) -> list[str]:
        try:
            return read_index(self)
        except Invalid as problem:
            raise StoreError(
                f"{layout.INDEX} in {self.name} {problem}",
                "the URL must serve a folder or bucket that `aotc push` has filled",
            ) from None

    def _open(self, name: str) -> BinaryIO:
        url = self._url._replace(path=f"{self._url.path.rstrip('/')}/{quote(name)}").geturl()
        # One streamed GET. Given no size, fsspec asks for it first and takes any failure for a 404.
        return self._fs.open(url, "rb", block_size=0, size=1)


class Bucket(Server):
    """A prefix in an object store, where each upload appears whole or not at all."""

    def __init__(self, url: str, fs: "AbstractFileSystem") -> None:
        super().__init__(url, fs)
        self._root = url.partition("://")[2].rstrip("/")

    def keys(self) -> list[str]:
        paths = self._call("list", self._fs.find, f"{self._root}/{layout.BUNDLES}/")
        keys = (layout.manifest_key(path.removeprefix(f"{self._root}/")) for path in paths)
        return sorted(key for key in keys if key)

    def endpoint(self) -> str:
        """The URL of the server, which the user's settings may have changed."""
        with self._request("reach"):
            return self._fs.s3.meta.endpoint_url if "s3" in self._fs.protocol else self._fs.base

    def size(self, name: str) -> int | None:
        def ask() -> int | None:
            try:
                return self._fs.size(f"{self._root}/{name}")
            except FileNotFoundError:
                return None

        return self._call(f"look for {name} in", ask)

    def upload(self, name: str, data: bytes | Path) -> None:
        # Not fs.open(..., "wb"), which commits what it has when it is interrupted.
        path, action = f"{self._root}/{name}", f"write {name} to"
        if isinstance(data, Path):
            self._call(action, self._fs.put_file, str(data), path)
        else:
            self._call(action, self._fs.pipe_file, path, data)

    def _open(self, name: str) -> BinaryIO:
        return self._fs.open(f"{self._root}/{name}", "rb", block_size=8 * disk.CHUNK)

    def _call(self, action: str, function: Callable[..., T], *arguments: object) -> T:
        def attempt() -> T:
            with self._request(action):
                return function(*arguments)

        return _retry(attempt)


Remote = Folder | Website | Bucket


def open_remote(url: str, protected: bool = False) -> Remote:
    """Makes no request of it. One that is `protected` refuses to be reached by plain HTTP over a network."""
    hint = "give a folder, or a URL that starts with s3://, gs://, http:// or https://"
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not (rest if separator else scheme).strip("/") and not url.startswith("/"):
        raise StoreError(f"{url!r} names no place", hint)
    if not separator:
        return Folder(Path(url).expanduser())
    if scheme == "file":
        return Folder(Path(unquote(rest)))
    if scheme not in _PACKAGES:
        raise StoreError(f"aotc cannot use a URL that starts with {scheme}://", hint)
    url = f"{scheme}://{rest}"
    try:
        return _open_website(url, protected) if scheme in ("http", "https") else _open_bucket(url, protected)
    except ImportError as error:
        install = f"pip install {_PACKAGES[scheme]}"
        raise StoreError(f"{scheme}:// needs a package that is not installed", install) from error
    except ValueError as error:
        raise StoreError(f"cannot use this {scheme}:// URL: {error}", hint) from error


def read_whole(remote: Remote, name: str, limit: int) -> bytes:
    def gather(content: Iterable[bytes]) -> bytes:
        data = bytearray()
        for chunk in content:
            data += chunk
            if len(data) > limit:
                raise Invalid(f"is over the limit of {limits.describe(limit)}")
        return bytes(data)

    return remote.read(name, gather)


def encode_index(keys: list[str]) -> bytes:
    """The list of keys that a web server cannot give by itself."""
    return json.dumps({"aotc_bundles": keys}, indent=1).encode() + b"\n"


def read_index(remote: Remote) -> list[str]:
    try:
        keys = json.loads(read_whole(remote, layout.INDEX, limits.INDEX_BYTES))["aotc_bundles"]
    except (ValueError, RecursionError, TypeError, KeyError):
        keys = None
    if not (isinstance(keys, list) and all(map(layout.is_hash, keys))):
        raise Invalid("is not a list of aotc bundles")
    return sorted(set(keys))


def _open_bucket(url: str, protected: bool) -> Bucket:
    import fsspec

    scheme = url.partition("://")[0]
    bucket = Bucket(url, fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True))
    if protected:
        require_protected(bucket.endpoint(), f"{url} is reached by")
    return bucket


def _open_website(url: str, protected: bool) -> Website:
    if protected:
        require_protected(url, "this pull would use")
    import aiohttp
    import fsspec

    async def check_redirect(
        _session: object, _context: object, redirect: aiohttp.TraceRequestRedirectParams
    ) -> None:
        headers = redirect.response.headers
        target = urljoin(str(redirect.url), headers.get("Location") or headers.get("URI", ""))
        try:
            require_protected(target, f"{redirect.url.host} redirects by")
        except StoreError:
            redirect.response.close()
            raise

    hooks = aiohttp.TraceConfig()
    if protected:
        hooks.on_request_redirect.append(check_redirect)
    # aiohttp's default limits a whole download to five minutes, and ignores HTTPS_PROXY.
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    settings = {"timeout": timeout, "trust_env": True, "trace_configs": [hooks]}
    return Website(url, fsspec.filesystem("http", client_kwargs=settings, skip_instance_cache=True))


def _is_final(error: Exception, status: object) -> bool:
    if isinstance(status, int):
        return 400 <= status < 500 and status not in (408, 429)
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs's form of status 403
        return True
    return isinstance(error, FileNotFoundError | PermissionError) or "Credentials" in type(error).__name__


def _retry(attempt: Callable[[], T]) -> T:
    """The manual promises four tries. fsspec's HTTP client makes one, and cannot restart a broken stream."""
    for pause in RETRY_PAUSES:
        try:
            return attempt()
        except Unreachable:
            time.sleep(pause)
    return attempt()
