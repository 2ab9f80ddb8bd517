"""`verify` and its result."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aotc.api.verify.judge import Verdict, judge
from aotc.cache.location import open_store
from aotc.cache.manifest import REPAIR, rank_programs, read_manifest, read_program
from aotc.cache.query import store_errors
from aotc.errors import CacheMiss, CorruptArtifact, Error, UsageError
from aotc.platform.paths import PathLike
from cache_store import NewerFormat, Store, StoreError
from cache_store.errors import UPGRADE


@dataclass(frozen=True)
class VerifiedBundle:
    """One bundle: a sentence for each file that cannot be read, and how it compared with eager, if it was.

    If it is `too_new`, its problem is not damage: a later aotc wrote it.
    """

    key: str
    problems: list[str]
    too_new: bool
    eager: Verdict | None

    @property
    def ok(self) -> bool:
        """Whether it is whole, and was not found to differ from its eager model."""
        return not self.problems and (self.eager is None or self.eager.result != "differs")


@dataclass(frozen=True)
class VerifyResult:
    """What `verify` found. `error` is the reason that `aotc verify` would exit with 1, if there is one."""

    cache_dir: Path
    bundles: list[VerifiedBundle]
    error: Error | None

    @property
    def ok(self) -> bool:
        """Whether the cache passed."""
        return self.error is None

    def __bool__(self) -> bool:
        # Otherwise `assert aotc.verify()` could never fail.
        return self.ok


def verify(
    keys: str | Iterable[str] = (),
    *,
    against_eager: bool = False,
    model: PathLike | None = None,
    trust_remote_code: bool = False,
    cache_dir: PathLike | None = None,
) -> VerifyResult:
    """Checks every byte of the bundles with these keys, or of the whole cache, against its digest.

    With `against_eager`, each whole bundle also runs beside its eager model, and one of several ranks is
    started on this machine. `model` names that model: a hub name, a folder or `file.py:func`.
    `trust_remote_code` lets its remote code run.

    Damage and differences are in the result. Only a wrong argument, or a missing cache or key, raises.
    """
    prefixes = _checked_keys(keys)
    _check_options(against_eager, model, trust_remote_code)
    name = None if model is None else os.fspath(model)
    store = open_store(cache_dir)
    with store_errors(CacheMiss):
        chosen = [store.resolve(prefix) for prefix in prefixes] or store.keys()
        if not chosen and not store.is_cache():
            raise CacheMiss(f"there is no aotc cache at {store.root}", "name one with --cache-dir")
    bundles = []
    with store_errors(CorruptArtifact):
        for key in dict.fromkeys(chosen):
            problems, verdict = _problems(store, key), None
            if against_eager and not problems:
                verdict = judge(store, read_manifest(store, key), name, trust_remote_code)
            too_new = any(isinstance(problem, CacheMiss | NewerFormat) for problem in problems)
            bundles.append(VerifiedBundle(key, [problem.message for problem in problems], too_new, verdict))
    return VerifyResult(store.root, bundles, _failure(bundles, named=bool(prefixes), compared=against_eager))


def _checked_keys(keys: object) -> list[str]:
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not all(isinstance(key, str) for key in listed):
        raise UsageError(f"keys cannot be {keys!r:.80}", "give a bundle's key, or a list of keys")
    return list(map(str, listed))


def _check_options(against_eager: object, model: object, trust_remote_code: object) -> None:
    for option, value in (("against_eager", against_eager), ("trust_remote_code", trust_remote_code)):
        if not isinstance(value, bool):
            raise UsageError(f"{option} cannot be {value!r:.80}", "give True or False")
    if not isinstance(model, str | os.PathLike | None):
        raise UsageError(
            f"model cannot be a {type(model).__name__}", "give a hub name, a folder or file.py:func"
        )
    if model is not None and not against_eager:
        raise UsageError("--model names the eager model to compare with", "add --against-eager")
    if trust_remote_code and model is None:
        raise UsageError("--trust-remote-code is for a model that you name", "add --against-eager --model X")


def _problems(store: Store, key: str) -> Sequence[Error | StoreError]:
    if damage := store.verify(key):
        return damage
    try:
        manifest = read_manifest(store, key)
        for rank in range(manifest.recipe.ranks):
            for name in rank_programs(manifest, rank):
                read_program(store, manifest, rank, name)
    except Error as error:
        return [error]
    return []


def _failure(bundles: list[VerifiedBundle], named: bool, compared: bool) -> Error | None:
    if damaged := sum(1 for bundle in bundles if bundle.problems and not bundle.too_new):
        return CorruptArtifact(f"found damage in {damaged} bundle{'s' if damaged > 1 else ''}", REPAIR)
    if newer := [bundle for bundle in bundles if bundle.too_new]:
        return CacheMiss(newer[0].problems[0], UPGRADE)
    verdicts = {bundle.key: bundle.eager for bundle in bundles if bundle.eager}
    for key, verdict in verdicts.items():
        if verdict.result == "differs" or (named and verdict.result == "skipped"):
            return Error(f"bundle {key[:12]}: {verdict.detail}", verdict.hint)
    if compared and not any(verdict.result == "agrees" for verdict in verdicts.values()):
        hints = [verdict.hint for verdict in verdicts.values()]
        hint = hints[0] if hints else "build one with aotc build --model NAME"
        return Error("no bundle could be compared with its eager model", hint)
    return None
