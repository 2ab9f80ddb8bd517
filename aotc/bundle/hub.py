"""Finds a Hugging Face model's files: in the local hub cache, and only failing that on the hub."""

import contextlib
import hashlib
import os
import re
import warnings
from pathlib import Path

from aotc.bundle.errors import Error
from aotc.bundle.location import user_cache

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?:https://huggingface\.co/)?((?:{_PART}/)?{_PART})/?(?:@([\w.+/-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30


def hub_cache() -> Path:
    """The folder where huggingface_hub keeps what it downloads."""
    home = os.environ.get("HF_HOME") or user_cache() / "huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home) / "hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def offline() -> bool:
    """Whether the user has forbidden calls to the hub."""
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def hub_repo(name: str) -> "HubRepo | None":
    """The repository that `org/name` or `org/name@revision` stands for, if `name` has that form."""
    match = _NAME.fullmatch(name)
    if match is None or ".." in name or "--" in match[1]:
        return None
    return HubRepo(match[1], match[2] or "main")


class HubRepo:
    """One revision of a model on the hub. Once a file is found, the rest come from the same commit."""

    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        self.revision = revision
        # Set once the hub is known to be out of reach, so that it is tried only once.
        self.unreachable = "HF_HUB_OFFLINE is set" if offline() else None
        self._cache = hub_cache()
        self._folder = self._cache / f"models--{name.replace('/', '--')}"
        self._commit = self._cached_commit()
        self._absent: set[str] = set()
        self._has_fetched = False

    def cached(self, filename: str) -> Path | None:
        """The file, if the hub cache has it."""
        if self._commit is None:
            return None
        path = self._folder / "snapshots" / self._commit / filename
        return path if os.path.isfile(path) else None

    def find(self, filename: str) -> Path | None:
        """The file, fetched if need be. None if the model has none, or if the hub is out of reach."""
        return self.cached(filename) or (self._fetch(filename) if self._offered(filename) else None)

    def lacks(self, filename: str) -> bool:
        """Whether the hub has said that the model has no such file."""
        return filename in self._absent or any(
            os.path.exists(self._mark(filename, by_hub)) for by_hub in (True, False)
        )

    def has(self, filename: str) -> bool:
        """Whether the model is known to have this file, which is not fetched."""
        return self.cached(filename) is not None or self._offered(filename)

    def not_cached(self, what: str) -> Error:
        """The error for something that is needed while the hub is out of reach."""
        return Error(
            f"the hub cache ({self._cache}) lacks {what} of {self.name}, and {self.unreachable}",
            f"run `{self._download_command()}` where the hub can be reached, or name a local folder",
        )

    def _download_command(self) -> str:
        return f"hf download {self.name}" + (
            f" --revision {self.revision}" if self.revision != "main" else ""
        )

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self.revision):
            return self.revision
        try:
            commit = (self._folder / "refs" / self.revision).read_text("ascii").strip()
        except (OSError, ValueError):
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def _offered(self, filename: str) -> bool:
        """Asks the hub, once. Left to itself, a download with no network retries for half a minute."""
        if self.unreachable or self.lacks(filename):
            return False
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.name, filename, revision=self._commit or self.revision)
            get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # The HTTP client, and so its errors, differ between releases.
            self._note_refusal(filename, error)
            return False
        return True

    def _note_refusal(self, filename: str, error: Exception) -> None:
        from huggingface_hub import errors

        # A mirror sends a bare status where the hub adds a code that says what is missing.
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        known = self._commit is not None and os.path.isdir(self._folder / "snapshots" / self._commit)
        is_gone = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if status == 404 and known and not is_gone:
            self._mark_absent(filename, by_hub=isinstance(error, errors.EntryNotFoundError))
        elif isinstance(error, errors.EntryNotFoundError):
            self._absent.add(filename)
        elif status not in (401, 403, 404) or self._filled():
            self._give_up(filename, error, is_passing=status not in (None, 401, 403, 404))
        elif isinstance(error, errors.GatedRepoError):
            raise Error(
                f"{self.name} is a gated model, and this machine has no access to it",
                f"accept its terms at https://huggingface.co/{self.name}, then set HF_TOKEN",
            ) from error
        elif isinstance(error, errors.RevisionNotFoundError):
            raise Error(
                f"{self.name} has no revision {self._commit or self.revision!r}",
                f"check what follows the @, or refresh the hub cache with `{self._download_command()}`",
            ) from error
        elif status == 401 and not is_gone and "Invalid credentials" in str(error):
            raise Error(
                f"the hub refused this machine's token when asked for {self.name}",
                "set HF_TOKEN to a valid one, or run `hf auth login`",
            ) from error
        elif status == 403:
            reason = error.server_message or "403 Forbidden"  # type: ignore[attr-defined]
            raise Error(
                f"the hub refuses this machine access to {self.name}: {' '.join(reason.split())[:200]}",
                "check the model's page, and that HF_TOKEN is a token that may read it",
            ) from error
        else:
            raise Error(
                f"{self.name} is neither a folder here nor a model that the Hugging Face hub will serve",
                "check the spelling; for a private model, set HF_TOKEN",
            ) from error

    def _mark_absent(self, filename: str, by_hub: bool) -> None:
        self._absent.add(filename)
        mark = self._mark(filename, by_hub)
        with contextlib.suppress(OSError):  # The mark only saves later processes from asking.
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _mark(self, filename: str, by_hub: bool) -> Path:
        """transformers trusts the hub's marks for good. A bare 404 holds only for the server that sent it."""
        server = hashlib.sha256(os.fsencode(os.environ.get("HF_ENDPOINT", ""))).hexdigest()[:12]
        return (
            self._folder / ".no_exist" / str(self._commit) / ("" if by_hub else f".aotc-{server}") / filename
        )

    def _filled(self) -> bool:
        return any(map(self.cached, ("model.safetensors", "model.safetensors.index.json")))

    def _fetch(self, filename: str) -> Path:
        from huggingface_hub import hf_hub_download

        revision = self._commit or self.revision
        try:
            path = Path(hf_hub_download(self.name, filename, revision=revision, cache_dir=self._cache))
        except Exception as error:
            raise Error(
                f"{filename} of {self.name} could not be fetched into {self._cache}: {_first_line(error)}",
                "try again, point HF_HOME at a writable folder, or set HF_HUB_OFFLINE=1 to use the cache",
            ) from error
        self._commit = path.parents[len(Path(filename).parts) - 1].name
        self._has_fetched = True
        return path

    def _give_up(self, filename: str, cause: BaseException, is_passing: bool) -> None:
        self.unreachable = f"the hub cannot be reached ({_first_line(cause)})"
        # With its weights there the cache was filled, and what it lacks the model is taken not to have.
        # Not so if it is being filled now, or if a busy hub may yet have the file.
        if self.cached("config.json") and (is_passing or self._has_fetched or not self._filled()):
            warnings.warn(
                f"{self.unreachable}; going on with the cached files of {self.name}, which lack {filename}",
                stacklevel=2,
            )


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
