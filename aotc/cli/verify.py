"""`aotc verify`."""

from dataclasses import asdict, dataclass
from typing import Any

import click

from aotc.bundle.errors import CorruptArtifact, Error, UsageError
from aotc.bundle.factory import as_factory
from aotc.bundle.hub import HubRepo
from aotc.bundle.lookup import is_for_model
from aotc.bundle.manifest import REPAIR, Manifest, rank_programs, read_manifest, read_program
from aotc.bundle.own_code import has_own_code
from aotc.bundle.source import open_model
from aotc.bundle.wanted import local_hardware
from aotc.bundle.world import world_size
from aotc.cli import completion
from aotc.cli.common import common_options, print_json
from aotc.cli.options import trust_option
from aotc.cli.text import plural, printable
from cache_store import Store


@dataclass(frozen=True)
class _Verdict:
    """How a bundle compared with eager: `agrees`, `differs` or `skipped`."""

    result: str
    detail: str
    distance: float | None = None
    hint: str | None = None


@click.command()
@click.argument("prefixes", metavar="[KEY]...", nargs=-1, shell_complete=completion.keys)
@click.option("--against-eager", is_flag=True, help="Also run each bundle beside the eager model.")
@click.option(
    "--model",
    metavar="X",
    shell_complete=completion.files,
    help="The eager model. Default: the bundle's config, with random weights.",
)
@trust_option
@common_options
def verify(
    store: Store,
    as_json: bool,
    prefixes: tuple[str, ...],
    against_eager: bool,
    model: str | None,
    trust_remote_code: bool,
) -> None:
    """Check every byte of the cache against its digest and, if asked, results against the eager model."""
    if model is not None and not against_eager:
        raise UsageError("--model names the eager model to compare with", "add --against-eager")
    if trust_remote_code and model is None:
        raise UsageError("--trust-remote-code is for a model that you name", "add --against-eager --model X")
    keys = [store.resolve(prefix) for prefix in prefixes] or store.keys()
    if not keys and not store.is_cache():
        raise Error(f"there is no aotc cache at {store.root}", "name one with --cache-dir")
    problems = {key: _problems(store, key) for key in keys}
    damaged = [key for key, found in problems.items() if found]
    whole = [key for key in problems if against_eager and key not in damaged]
    verdicts = {key: _verdict(store, read_manifest(store, key), model, trust_remote_code) for key in whole}
    failure = _failure(damaged, verdicts, named=bool(prefixes), compared=against_eager)
    if as_json:
        bundles = [{"key": key, "ok": not found, "problems": found} for key, found in problems.items()]
        for bundle in bundles:
            if verdict := verdicts.get(str(bundle["key"])):
                bundle |= {"ok": verdict.result != "differs", "eager": asdict(verdict)}
        print_json({"cache_dir": str(store.root), "ok": failure is None, "bundles": bundles})
    else:
        for key, found in problems.items():
            verdict = verdicts.get(key)
            state = "DAMAGED" if found else "DIFFERS" if verdict and verdict.result == "differs" else "ok"
            click.echo(f"{key[:12]}  {state}")
            for line in [verdict.detail] if verdict else found:
                click.echo(f"  {printable(line)}")
        click.echo(printable(f"Checked {plural(len(problems), 'bundle')} in {store.root}"))
    if failure:
        raise failure


def verify_rank(cache_dir: str, key: str, model: str | None, trusted: bool) -> float:
    """Does one rank's part of a comparison with eager."""
    from aotc.cli.against_eager import compare

    return compare(cache_dir, key, model, trusted)


def _failure(damaged: list[str], verdicts: dict[str, _Verdict], named: bool, compared: bool) -> Error | None:
    if damaged:
        return CorruptArtifact(f"found damage in {plural(len(damaged), 'bundle')}", REPAIR)
    for key, verdict in verdicts.items():
        if verdict.result == "differs" or (named and verdict.result == "skipped"):
            return Error(f"bundle {key[:12]}: {verdict.detail}", verdict.hint)
    if compared and not any(verdict.result == "agrees" for verdict in verdicts.values()):
        hints = [verdict.hint for verdict in verdicts.values()]
        return Error("no bundle could be compared with its eager model", [*hints, "run aotc build first"][0])
    return None


def _verdict(store: Store, manifest: Manifest, model: str | None, trusted: bool) -> _Verdict:
    if obstacle := _obstacle(manifest, model, trusted):
        return _Verdict("skipped", f"not compared with eager: {obstacle[0]}", hint=obstacle[1])
    model = model or _downloaded(manifest)
    job: dict[str, Any] = {"cache_dir": str(store.root), "key": manifest.key, "model": model}
    job["trusted"] = trusted and has_own_code(manifest)
    detail, distance = f"agrees with eager ({model or 'random weights'})", None
    try:
        if manifest.recipe.ranks == world_size():
            distance = verify_rank(**job)
        else:
            from aotc.cli.launch import launch

            launch(manifest.recipe.ranks, job, click.get_current_context().params["verbose"], "verify")
    except Error as error:
        return _Verdict("differs", error.message, hint=error.hint)
    return _Verdict("agrees", detail if distance is None else f"{detail} to within {distance:.1g}", distance)


def _obstacle(manifest: Manifest, model: str | None, trusted: bool) -> tuple[str, str] | None:
    """Why a bundle cannot be compared here, and what to do about it."""
    if not any(hardware.runs(manifest.target) for hardware in local_hardware(None, None)):
        return f"it is for {manifest.target}", "verify it on a machine that runs that target"
    factory = as_factory(model) if model else None
    if manifest.identity.kind == "module":
        if factory is None or factory.name != manifest.identity.name:
            return f"it needs the source of {manifest.identity.name}", "pass --model file.py:func"
    elif model and (factory or not is_for_model(manifest.stored, open_model(model))):
        return f"it was not built for {model}", "leave out --model, or run aotc explain"
    elif has_own_code(manifest) and not trusted:
        return "its eager model is the model's own code", "pass --model X --trust-remote-code"
    return None


def _downloaded(manifest: Manifest) -> str | None:
    """The hub model that a bundle was built from, if its weights are on this machine."""
    name = manifest.identity.name
    if "/" not in name:
        return None
    files = open_model(name)
    names = ("model.safetensors", "model.safetensors.index.json")
    is_here = isinstance(files.place, HubRepo) and any(map(files.place.cached, names))
    return name if is_here and is_for_model(manifest.stored, files) else None


def _problems(store: Store, key: str) -> list[str]:
    if damage := store.verify(key):
        return [error.message for error in damage]
    try:
        manifest = read_manifest(store, key)
        for rank in range(manifest.recipe.ranks):
            for name in rank_programs(manifest, rank):
                read_program(store, manifest, rank, name)
    except Error as error:
        return [error.message]
    return []
