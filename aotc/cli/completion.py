"""What a shell offers for each kind of value. It runs on a key press, so it imports no torch."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

from aotc.cache.location import open_store
from aotc.cache.manifest import read_manifest
from aotc.cli.text import printable
from aotc.errors import Error
from aotc.platform.target import CPUS, LOCAL
from cache_store import StoreError

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def words(offered: Iterable[str]) -> Completer:
    """Completes one of these words."""
    return lambda _context, _option, typed: [CompletionItem(w) for w in offered if w.startswith(typed)]


dtypes = words(("float32", "bfloat16", "float16"))
targets = words((*LOCAL, *CPUS, "sm_80", "sm_86", "sm_89", "sm_90"))


def files(_context: click.Context, _option: click.Parameter, typed: str) -> list[CompletionItem]:
    """Leaves it to the shell to complete a path."""
    return [CompletionItem(typed, type="file")]


def recipes(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    """The shipped recipes that begin so, else paths."""
    from aotc.recipes.file import shipped_recipes  # Imports yaml.

    return words(shipped_recipes())(context, option, typed) or files(context, option, typed)


def keys(context: click.Context, _option: click.Parameter, typed: str) -> list[CompletionItem]:
    """The keys in the cache, as short as they are printed, each with its model and target."""
    store, items = open_store(context.params.get("cache_dir")), []
    try:
        found = [key for key in store.keys() if key.startswith(typed.lower())]  # noqa: SIM118
    except StoreError:
        return []
    for key in found:
        try:
            manifest = read_manifest(store, key)
            about = printable(f"{manifest.identity.name} for {manifest.target}")
        except Error:
            about = "unreadable"
        items.append(CompletionItem(key if len(typed) > 12 else key[:12], help=about))
    return items


def keys_or_files(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    """The keys that begin so, else paths."""
    return keys(context, option, typed) or files(context, option, typed)
