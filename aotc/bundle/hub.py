"""Finds a Hugging Face model's files: in the local hub cache, and only failing that on the hub."""

import os
import re
import warnings
from pathlib import Path

from aotc.bundle.errors import Error
from aotc.bundle.location import user_cache

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?:https://huggingface\.co/)?((?:{_PART}/)?{_PART})/?(?:@([\w.+/-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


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

    def cached(self, filename: str) -> Path | None:
        """The file, if the hub cache has it."""
        if self._commit is None:
            return None
        path = self._folder / "snapshots" / self._commit / filename
        return path if os.path.isfile(path) else None

    def find(self, filename: str) -> Path | None:
        """The file, fetched if need be. None if the model has none, or if the hub is out of reach."""
        if path := self.cached(filename):
            return path
        if self.unreachable or self.lacks(filename):
            return None
        return self._fetch(filename)

    def lacks(self, filename: str) -> bool:
        """Whether the hub has said that the model has no such file."""
        marked = self._commit and os.path.exists(self._folder / ".no_exist" / self._commit / filename)
        return bool(marked) or filename in self._absent

    def has(self, filename: str) -> bool:
        """Whether the model is known to have this file, which is not fetched."""
        if self.cached(filename) or self.unreachable:
            return self.cached(filename) is not None
        from huggingface_hub import file_exists

        try:
            return bool(file_exists(self.name, filename, revision=self._commit or self.revision))
        except Exception:  # This only words another error, which the caller goes on to raise.
            return False

    def not_cached(self, what: str) -> Error:
        """The error for something that is needed while the hub is out of reach."""
        return Error(
            f"the hub cache ({self._cache}) lacks {what} of {self.name}, and {self.unreachable}",
            f"run `hf download {self.name}` where the hub can be reached, or name a local folder",
        )

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self.revision):
            return self.revision
        try:
            commit = (self._folder / "refs" / self.revision).read_text("ascii").strip()
        except (OSError, ValueError):
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def _fetch(self, filename: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        revision = self._commit or self.revision
        try:
            path = Path(hf_hub_download(self.name, filename, revision=revision, cache_dir=self._cache))
        except errors.LocalEntryNotFoundError as error:
            self._give_up(filename, error.__cause__ or error)
            return None
        except errors.EntryNotFoundError:
            self._absent.add(filename)
            return None
        except errors.GatedRepoError as error:
            raise Error(
                f"{self.name} is a gated model, and this machine has no access to it",
                f"accept its terms at https://huggingface.co/{self.name}, then set HF_TOKEN",
            ) from error
        except errors.RevisionNotFoundError as error:
            raise Error(f"{self.name} has no revision {revision!r}", "check what follows the @") from error
        except errors.RepositoryNotFoundError as error:
            raise Error(
                f"{self.name} is neither a folder here nor a model on the Hugging Face hub",
                "check the spelling; for a private model, set HF_TOKEN",
            ) from error
        except Exception as error:  # The HTTP client, and so its errors, differ between releases.
            raise Error(
                f"{filename} of {self.name} could not be fetched into {self._cache}: {_first_line(error)}",
                "try again, point HF_HOME at a writable folder, or set HF_HUB_OFFLINE=1 to use what is cached",
            ) from error
        self._commit = path.parents[len(Path(filename).parts) - 1].name
        return path

    def _give_up(self, filename: str, cause: BaseException) -> None:
        self.unreachable = f"the hub did not serve {filename} ({_first_line(cause)})"
        # With its weights there the cache was filled, and what it lacks the model is taken not to have.
        filled = self.cached("model.safetensors") or self.cached("model.safetensors.index.json")
        if self.cached("config.json") and not filled:
            warnings.warn(f"{self.unreachable}; going on with the cached files of {self.name}", stacklevel=2)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
