"""Turns a caller's arguments into the builds that they list, or the bundle that a load wants."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from aotc.cache.lookup import Query, look_up
from aotc.cache.manifest import Identity, Manifest
from aotc.cache.miss import build_command, failure
from aotc.errors import CacheMiss, Error, UsageError
from aotc.platform import host
from aotc.platform.paths import PathLike
from aotc.platform.target import LOCAL, Target
from aotc.recipes.options import Options, expand, parse_options
from cache_store import Store, StoreError, layout


def list_builds(given: Mapping[str, Any], recipe: PathLike | None) -> list[Options]:
    """The builds that a recipe lists, with the `given` options in place of its own."""
    overrides = parse_options(given)
    groups: list[Options] = [{}]
    if recipe is not None:
        from aotc.recipes.file import read_recipe  # Imports yaml.

        groups = read_recipe(recipe)
    builds = expand({**group, **overrides} for group in groups)
    if not all("model" in build for build in builds):
        raise UsageError("no model is named", "pass --model, or a recipe with a `model` for each build")
    return builds


def one_build(given: Mapping[str, Any], recipe: PathLike | None) -> Options:
    """As `list_builds`, for a load."""
    builds = list_builds(given, recipe)
    if len(builds) > 1:
        raise UsageError(
            f"a load takes one bundle, and these options list {len(builds)}",
            "give one model, target, dtype and number of ranks",
        )
    return builds[0]


def local_hardware(device: object = None, target: str | None = None) -> tuple[Target, ...]:
    """What a load can run on here, GPU first: all of it, or what a torch `device` or a `target` leaves."""
    if device is None and target is None:
        return (gpu, host.cpu()) if (gpu := host.gpu()) else (host.cpu(),)
    if device is None:
        device = target if target in LOCAL else Target(str(target)).device
    text = f"cuda:{device}" if type(device) is int else str(device).strip().lower()
    match = re.fullmatch(r"(cpu|cuda)(?::(\d{1,4}))?", text)
    if not match:
        raise UsageError(f"device cannot be {device!r}", "choose from cpu, cuda, cuda:N")
    here = host.cpu() if match[1] == "cpu" else host.gpu(int(match[2]) if match[2] else None)
    if here is None:
        raise CacheMiss(f"{text} is asked for, but torch finds no such GPU here", "aotc doctor")
    if target is None or target == here.device:
        return (here,)
    if not here.runs(Target(target)):
        raise CacheMiss(
            f"the target {target} is asked for, but {text} here is {here}", "leave the target out"
        )
    return (Target(target),)


def load_query(
    identity: Identity,
    options: Options,
    hardware: tuple[Target, ...],
    world: int,
    key: str | None = None,
    digest: str | None = None,
) -> Query:
    """What a load needs. Without `tp` and `pp`, that is any bundle with `world` ranks."""
    given = {name: value for name, value in options.items() if name not in ("model", "target")}
    if "tp" in given or "pp" in given:
        given = {"tp": 1, "pp": 1, **given}
        world = given["tp"] * given["pp"]
    pinned = None if digest is None else parse_digest(digest)
    return Query(identity, hardware, world, given, key=key, digest=pinned)


def parse_digest(given: object) -> str:
    """A manifest's digest, however it was typed."""
    digest = str(given).strip().lower().removeprefix("sha256:")
    if not layout.is_hash(digest):
        raise UsageError(
            f"the digest {given!r:.80} is not 64 hexadecimal digits",
            "give the whole digest that `aotc build` printed",
        )
    return digest


def find_bundle(store: Store, query: Query, model: str, recipe: PathLike | None = None) -> Manifest:
    """The bundle that a load takes. `model` and `recipe` are as the user typed them, for the hint."""
    with store_errors(CacheMiss):
        lookup = look_up(store, query)
    command = build_command(store, lookup, model, os.fspath(recipe) if recipe else None)
    if error := failure(store, lookup, command):
        raise error
    return lookup.matches[0]


@contextlib.contextmanager
def store_errors(kind: type[Error]) -> Iterator[None]:
    """Raises the store's errors as aotc's, so that a caller has one base class to catch."""
    try:
        yield
    except StoreError as error:
        raise kind(error.message, error.hint) from error
