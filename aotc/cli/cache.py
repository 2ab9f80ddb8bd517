"""`aotc cache`: where the cache is, and removing bundles from it."""

import re

import click

from aotc.cli import completion
from aotc.cli.common import common_options, print_json
from aotc.cli.text import plural, size
from aotc.errors import UsageError
from cache_store import Store
from cache_store import prune as pruning

_SECONDS = {
    name: seconds
    for names, seconds in (
        ("s sec second seconds", 1),
        ("m min minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 24 * 3600),
        ("w week weeks", 7 * 24 * 3600),
    )
    for name in names.split()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


@click.group()
def cache() -> None:
    """Find the cache, or free space in it."""


@cache.command("dir")
@common_options
def dir_(store: Store, as_json: bool) -> None:
    """Print the cache's folder."""
    if as_json:
        print_json({"cache_dir": str(store.root)})
    else:
        click.echo(store.root)


@cache.command()
@click.argument("keys", metavar="KEY...", nargs=-1, shell_complete=completion.keys, required=True)
@common_options
def rm(keys: tuple[str, ...], store: Store, as_json: bool) -> None:
    """Remove bundles, and the artifacts that only they need."""
    _report(store, pruning.remove(store, keys), dry_run=False, as_json=as_json)


@cache.command()
@click.option("--older-than", metavar="AGE", help="Remove bundles unused for this long, as in 7d or 12h.")
@click.option(
    "--max-size",
    metavar="SIZE",
    help="Remove the least recently used bundles until the cache fits, as in 10GB.",
)
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and remove nothing.")
@common_options
def prune(older_than: str | None, max_size: str | None, dry_run: bool, store: Store, as_json: bool) -> None:
    """Remove files that no bundle needs and, if asked, old bundles."""
    freed = pruning.prune(
        store,
        older_than=None if older_than is None else parse_age(older_than),
        max_size=None if max_size is None else parse_size(max_size),
        dry_run=dry_run,
    )
    _report(store, freed, dry_run, as_json)


def parse_age(text: str) -> float:
    """Seconds, from text such as `7d`."""
    # "1M" may mean a month, and reading it as a minute would empty the cache.
    seconds = None if text.strip().endswith("M") else _quantity(text, _SECONDS)
    if seconds is None:
        raise UsageError(
            f"--older-than {text!r} is not an age", "give a number and s, m, h, d or w, as in 7d"
        )
    return seconds


def parse_size(text: str) -> int:
    """Bytes, from text such as `10GB`."""
    count = _quantity(text, _BYTES)
    if count is None:
        raise UsageError(
            f"--max-size {text!r} is not a size", "give a number and a unit, as in 500MB or 10GiB"
        )
    return round(count)


def _quantity(text: str, units: dict[str, int]) -> float | None:
    typed = text.strip().lower()
    if typed == "0":
        return 0
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+) *([a-z]*)", typed)
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def _report(store: Store, freed: pruning.Freed, dry_run: bool, as_json: bool) -> None:
    if as_json:
        print_json(
            {
                "cache_dir": str(store.root),
                "dry_run": dry_run,
                "removed": freed.keys,
                "objects": freed.objects,
                "freed_bytes": freed.bytes,
                "kept_bundles": freed.kept_bundles,
                "kept_bytes": freed.kept_bytes,
            }
        )
        return
    remove, free = ("would remove", "Would free") if dry_run else ("removed", "Freed")
    for key in freed.keys:
        click.echo(f"{remove} {key[:12]}")
    gone = f"{plural(len(freed.keys), 'bundle')}, {plural(freed.objects, 'object')}"
    kept = f"{plural(freed.kept_bundles, 'bundle')} in {size(freed.kept_bytes)}"
    click.echo(f"{free} {size(freed.bytes)} ({gone}), leaving {kept}.")
