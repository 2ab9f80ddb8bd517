"""`aotc verify`."""

from dataclasses import asdict

import click

from aotc.api.verify.judge import Verdict, judge
from aotc.cache.manifest import REPAIR, rank_programs, read_manifest, read_program
from aotc.cli import completion
from aotc.cli.common import common_options, print_json
from aotc.cli.options import trust_option
from aotc.cli.text import plural, printable
from aotc.errors import CorruptArtifact, Error, UsageError
from cache_store import Store


@click.command()
@click.argument("prefixes", metavar="[KEY]...", nargs=-1, shell_complete=completion.keys)
@click.option("--against-eager", is_flag=True, help="Also run each bundle beside the eager model.")
@click.option(
    "--model",
    metavar="X",
    shell_complete=completion.files,
    help="The eager model. Default: its weights if they are downloaded, else random ones.",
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
    verdicts = {key: judge(store, read_manifest(store, key), model, trust_remote_code) for key in whole}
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


def _failure(damaged: list[str], verdicts: dict[str, Verdict], named: bool, compared: bool) -> Error | None:
    if damaged:
        return CorruptArtifact(f"found damage in {plural(len(damaged), 'bundle')}", REPAIR)
    for key, verdict in verdicts.items():
        if verdict.result == "differs" or (named and verdict.result == "skipped"):
            return Error(f"bundle {key[:12]}: {verdict.detail}", verdict.hint)
    if compared and not any(verdict.result == "agrees" for verdict in verdicts.values()):
        hints = [verdict.hint for verdict in verdicts.values()]
        hint = hints[0] if hints else "build one with aotc build --model NAME"
        return Error("no bundle could be compared with its eager model", hint)
    return None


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
