"""What `attach` and `compile` are told, checked once, and the lookup that follows from it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from aotc.api.subjects import Live, refuse_options_for_names
from aotc.cache.location import open_store
from aotc.cache.manifest import Manifest
from aotc.cache.query import find_bundle, one_build
from aotc.errors import UsageError
from aotc.platform.paths import PathLike
from aotc.recipes.options import Options, nearest, whole_number
from cache_store import Store

Dynamic: TypeAlias = bool | Mapping[str, int | Sequence[int]] | None
_POLICIES = ("error", "eager", "build")


def is_disabled() -> bool:
    """Whether AOTC_DISABLE says to attach nothing."""
    return os.environ.get("AOTC_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def policy_of(on_miss: str | None, default: str) -> str:
    """What to do on a miss: `on_miss`, else AOTC_ON_MISS, else `default`."""
    policy = str(on_miss or os.environ.get("AOTC_ON_MISS") or default).strip().lower()
    if policy not in _POLICIES:
        raise UsageError(f"on_miss cannot be {policy!r}", nearest(policy, _POLICIES))
    return policy


@dataclass(frozen=True)
class AttachSettings:
    """`options` are a build's, with the recipe's among them. The last three matter only to a build."""

    policy: str
    store: Store
    options: Options
    recipe: PathLike | None
    device: Any
    key: str | None
    digest: str | None
    jobs: int | None
    fullgraph: bool
    dynamic: Dynamic

    @classmethod
    def of(
        cls, policy: str, given: Mapping[str, Any], fullgraph: bool = False, dynamic: Dynamic = None
    ) -> "AttachSettings":
        """The settings that a caller's keywords give."""
        rest = dict(given)
        names = ("cache_dir", "recipe", "device", "key", "digest", "jobs")
        cache_dir, recipe, device, key, digest, jobs = (rest.pop(name, None) for name in names)
        if policy == "build" and (key or digest):
            raise UsageError("a pinned bundle cannot be built again", 'leave out on_miss="build", or the pin')
        options = one_build({"model": "module", **rest}, recipe)
        refuse_options_for_names(options)
        jobs = None if jobs is None else whole_number("jobs", jobs, 1, 1024)
        options = {name: value for name, value in options.items() if name != "model"}
        return cls(
            policy, open_store(cache_dir), options, recipe, device, key, digest, jobs, fullgraph, dynamic
        )

    def find(self, live: Live, device: object, **narrower: object) -> Manifest:
        """The bundle for a model on `device`, if that is known. Raises `CacheMiss` if there is none."""
        asked = f"cuda:{self.device}" if type(self.device) is int else str(self.device).strip().lower()
        known = live.subject.known_device
        if known and self.device is not None and asked not in (str(known), known.type, f"{known}:0"):
            raise UsageError(
                f"{live.name} is on {known}, and attach does not move it to {asked}",
                "move it with .to() first",
            )
        with live.pristine():
            query = live.query(narrower | self.options, device or self.device, 1, self.key, self.digest)
            return find_bundle(self.store, query, live.spec, self.recipe)
