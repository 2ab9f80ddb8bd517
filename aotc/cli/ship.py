"""`aotc export`, `import`, `push` and `pull`: moving bundles between machines."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from aotc.api.shipping import model_and_target, model_chooser
from aotc.cache.query import parse_digest
from aotc.cli import completion
from aotc.cli.common import common_options, print_json, warn
from aotc.cli.progress import show_progress
from aotc.cli.text import plural, printable, size, table
from aotc.errors import UsageError
from cache_store import Store, StoredBundle, archive
from cache_store.pull import pull as pull_bundles
from cache_store.push import push as push_bundles
from cache_store.transfer import OnProgress, Transfer

_PROGRESS_STEPS = 20  # a CI log gets a line for each

_keys_argument = click.argument("keys", metavar="[KEY]...", nargs=-1, shell_complete=completion.keys)
_digest_option = click.option(
    "--digest",
    "digests",
    metavar="SHA256",
    multiple=True,
    help="Take only the bundle with this digest, and fail without it. May be repeated.",
)


@click.command()
@_keys_argument
@click.option(
    "-o",
    "--output",
    metavar="FILE.tar",
    required=True,
    shell_complete=completion.files,
    help="The archive to write.",
)
@common_options
def export(keys: tuple[str, ...], output: str, store: Store, as_json: bool) -> None:
    """Write bundles to one tar file. Default: all of them."""
    if output == "-":
        raise UsageError("export cannot write to stdout", "name the archive, as in `-o bundles.tar`")
    path = Path(output).expanduser()
    with _progress("exporting") as progress:
        done = archive.export_archive(store, keys, path, progress)
    _report(done, "exported", as_json, output=str(path))


@click.command("import")
@click.argument("files", metavar="FILE.tar...", nargs=-1, required=True, shell_complete=completion.files)
@_digest_option
@common_options
def import_(files: tuple[str, ...], digests: tuple[str, ...], store: Store, as_json: bool) -> None:
    """Verify archives, and add their bundles to the cache."""
    pins = [parse_digest(text) for text in digests]
    with _progress("importing") as progress:
        done = archive.import_archives(store, [Path(file).expanduser() for file in files], pins, progress)
    _report(done, "imported", as_json, cache_dir=str(store.root))


@click.command()
@click.argument("url")
@_keys_argument
@common_options
def push(url: str, keys: tuple[str, ...], store: Store, as_json: bool) -> None:
    """Copy bundles to a folder, s3:// or gs://. Default: all of them."""
    with _progress("pushing") as progress:
        done = push_bundles(store, url, keys, progress)
    _report(done, "pushed", as_json, cache_dir=str(store.root))


@click.command()
@click.argument("url")
@click.option("--model", metavar="X", shell_complete=completion.files, help="Take only this model's bundles.")
@_digest_option
@common_options
def pull(url: str, model: str | None, digests: tuple[str, ...], store: Store, as_json: bool) -> None:
    """Copy bundles from a folder, s3://, gs:// or https://.

    Plain http:// from another machine needs --digest.
    """
    pins = [parse_digest(text) for text in digests]
    choose = None if model is None else model_chooser(model)
    with _progress("pulling") as progress:
        done = pull_bundles(store, url, choose=choose, digests=pins, progress=progress)
    _report(done, "pulled", as_json, cache_dir=str(store.root))


@contextmanager
def _progress(stage: str) -> Iterator[OnProgress]:
    with show_progress() as shown:

        def advance(done: int, total: int) -> None:
            if done and done * _PROGRESS_STEPS // total > (done - 1) * _PROGRESS_STEPS // total:
                shown.advance(done, total, "files")

        shown.stage(stage)
        yield advance


def _report(done: Transfer, verb: str, as_json: bool, **places: str) -> None:
    for text in done.warnings:
        warn(text)
    rows = [_row(bundle, verb) for bundle in done.added] + [
        _row(bundle, "present") for bundle in done.present
    ]
    if as_json:
        keys = [row["key"] for row in rows]
        print_json({**places, "keys": keys, "bundles": rows, "files": done.files, "bytes": done.bytes})
        return
    cells = ((row["status"], row["key"][:12], row["model"], row["target"], row["digest"]) for row in rows)
    click.echo(table(("status", "key", "model", "target", "digest"), cells))
    summary = f"{verb.capitalize()} {plural(len(done.added), 'bundle')}"
    if "output" in places:
        summary += f" to {printable(places['output'])}"
    summary += f" ({plural(done.files, 'file')}, {size(done.bytes)})"
    click.echo(f"{summary}; {len(done.present)} already there." if done.present else f"{summary}.")


def _row(bundle: StoredBundle, status: str) -> dict[str, str]:
    model, target = model_and_target(bundle)
    return {"status": status, "key": bundle.key, "digest": bundle.digest, "model": model, "target": target}
