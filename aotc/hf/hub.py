"""Finds a Hugging Face model's files: in the local hub cache, and only failing that on the hub.

huggingface_hub gives the settings and makes every request. Its cache is read here, because importing
`try_to_load_from_cache` takes 0.2 to 0.3 s: a tenth of a small model's start-up, and as long as a lookup.
"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path

from aotc.errors import Error

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?:https://huggingface\.co/)?((?:{_PART}/)?{_PART})/?(?:@([\w.+/-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30


class NotFetched(Error):
    """A file that the hub cache lacks and the model may have, while the hub is out of reach."""


def hub_repo(name: str) -> "HubRepo | None":
    """The repository that `org/name` or `org/name@revision` stands for, if `name` has that form."""
    match = _NAME.fullmatch(name)
    if match is None or ".." in name or "--" in match[1]:
        return None
    return HubRepo(match[1], match[2] or "main")


class HubRepo:
    """One revision of a model on the hub. Once a file is found, the rest come from the same commit."""

    def __init__(self, name: str, revision: str) -> None:
        from huggingface_hub import constants

        self.name = name
        self.revision = revision
        # Set once the hub is known to be out of reach, so that it is tried only once.
        self.unreachable = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else None
        self._cache = Path(constants.HF_HUB_CACHE)
        self._folder = self._cache / f"models--{name.replace('/', '--')}"
        self._commit = self._cached_commit()
        self._absent: set[str] = set()
        self._listed = self._cached_listing()
        self._may_list = True

    def cached(self, filename: str) -> Path | None:
        """The file, if the hub cache has it."""
        if self._commit is None:
            return None
        path = self._folder / "snapshots" / self._commit / filename
        return path if os.path.isfile(path) else None

    def find(self, filename: str) -> Path | None:
        """The file, fetched if need be, or None if the model is known to have none."""
        if path := self.cached(filename):
            return path
        if self._offered(filename):
            return self._fetch(filename)
        if self.lacks(filename):
            return None
        raise self.not_cached(filename)

    def lacks(self, filename: str) -> bool:
        """Whether the hub has said that the model has no such file."""
        if self._listed is not None and filename not in self._listed:
            return True
        return filename in self._absent or any(
            os.path.exists(self._mark(filename, by_hub)) for by_hub in (True, False)
        )

    def has(self, filename: str) -> bool:
        """Whether the model is known to have this file, which is not fetched."""
        return self.cached(filename) is not None or self._offered(filename)

    def not_cached(self, what: str) -> NotFetched:
        """The error for something that is needed while the hub is out of reach."""
        is_known = self._listed is not None or what in ("config.json", "the weights")
        doubt = "" if is_known else ", which may or may not have one"
        return NotFetched(
            f"the hub cache ({self._cache}) lacks {what} of {self.name}{doubt}, and {self.unreachable}",
            f"where the hub can be reached, load the model once or run `{self._download_command()}`; "
            "or name a local folder",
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

    def _listing_paths(self) -> tuple[Path, Path]:
        """Where `hf download` keeps its list of the commit's files, and where aotc keeps one."""
        theirs = self._folder / "trees" / f"{self._commit}.json"
        return theirs, self._folder / ".no_exist" / str(self._commit) / ".aotc-files.json"

    def _cached_listing(self) -> frozenset[str] | None:
        for path in self._listing_paths():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                if "config.json" in (listed := frozenset(json.loads(path.read_bytes())["files"])):
                    return listed
        return None

    def _list_files(self) -> None:
        """Notes all that the model lacks with one request, so that it loads offline, as the manual promises.

        Where a mirror gives no listing, each file is asked for and marked.
        """
        from huggingface_hub import HfApi

        self._may_list = False
        with contextlib.suppress(Exception):  # The HTTP client, and so its errors, differ between releases.
            listed = HfApi().list_repo_files(self.name, revision=self._commit)
            if "config.json" in listed:
                self._listed = frozenset(listed)
                self._listing_paths()[1].write_text(json.dumps({"files": listed}))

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
            if self._may_list and self._listed is None:
                self._list_files()
        elif isinstance(error, errors.EntryNotFoundError):
            self._absent.add(filename)
        elif status not in (401, 403, 404) or self._filled():
            self.unreachable = f"the hub cannot be reached ({_first_line(error)})"
        else:
            raise self._refusal(error, status) from error

    def _refusal(self, error: Exception, status: int) -> Error:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return Error(
                f"{self.name} is a gated model, and this machine has no access to it",
                f"accept its terms at https://huggingface.co/{self.name}, then set HF_TOKEN",
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return Error(
                f"{self.name} has no revision {self._commit or self.revision!r}",
                f"check what follows the @, or refresh the hub cache with `{self._download_command()}`",
            )
        is_missing = isinstance(error, errors.RepositoryNotFoundError)
        if status == 401 and not is_missing and "Invalid credentials" in str(error):
            return Error(
                f"the hub refused this machine's token when asked for {self.name}",
                "set HF_TOKEN to a valid one, or run `hf auth login`",
            )
        if status == 403:
            reason = getattr(error, "server_message", None) or "403 Forbidden"
            return Error(
                f"the hub refuses this machine access to {self.name}: {' '.join(reason.split())[:200]}",
                "check the model's page, and that HF_TOKEN is a token that may read it",
            )
        return Error(
            f"{self.name} is neither a folder here nor a model that the Hugging Face hub will serve",
            "check the spelling; for a private model, set HF_TOKEN",
        )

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
        return path


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
