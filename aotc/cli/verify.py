"""`aotc verify`."""

import click

from aotc.bundle.errors import CorruptArtifact, Error
from aotc.bundle.manifest import REPAIR, rank_programs, read_manifest, read_program
from aotc.cli.common import common_options, print_json
from aotc.cli.text import plural, printable
from cache_store import Store


@click.command()
@click.argument("prefixes", metavar="[KEY]...", nargs=-1)
@common_options
def verify(store: Store, as_json: bool, prefixes: tuple[str, ...]) -> None:
    """Check every byte of the cache against its digest."""
    keys = [store.resolve(prefix) for prefix in prefixes] or store.keys()
    if not keys and not store.is_cache():
        raise Error(f"there is no aotc cache at {store.root}", "name one with --cache-dir")
    problems = {key: _problems(store, key) for key in keys}
    damaged = [key for key, found in problems.items() if found]
    if as_json:
        bundles = [{"key": key, "ok": not found, "problems": found} for key, found in problems.items()]
        print_json({"cache_dir": str(store.root), "ok": not damaged, "bundles": bundles})
    else:
        for key, found in problems.items():
            click.echo(f"{key[:12]}  {'DAMAGED' if found else 'ok'}")
            for problem in found:
                click.echo(f"  {printable(problem)}")
        click.echo(printable(f"Checked {plural(len(problems), 'bundle')} in {store.root}"))
    if damaged:
        raise CorruptArtifact(f"found damage in {plural(len(damaged), 'bundle')}", REPAIR)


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
