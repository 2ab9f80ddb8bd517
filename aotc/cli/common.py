"""What every command shares: the common options, how failures are reported, and the exit codes."""

import contextlib
import functools
import json
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator

import click

from aotc.api.failures import as_error
from aotc.cache.location import open_store
from aotc.cli.text import printable
from aotc.errors import UsageError


def common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --cache-dir, --json and -v, and reports failures. The command gets `store` and `as_json`."""

    @click.option(
        "--cache-dir",
        type=click.Path(readable=False),
        metavar="DIR",
        help="The cache. Default: $AOTC_CACHE_DIR, else ~/.cache/aotc.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @click.option("-v", "--verbose", is_flag=True, help="Show the traceback of a failure.")
    @functools.wraps(command)
    def wrapper(*, cache_dir: str | None, verbose: bool, **arguments: object) -> None:
        with _reported(verbose):
            command(store=open_store(cache_dir), **arguments)

    return wrapper


def print_json(data: object) -> None:
    """Prints a command's result for `--json`."""
    click.echo(json.dumps(data, indent=2))


def warn(text: str) -> None:
    """Prints a warning to stderr."""
    click.echo(f"warning: {printable(text, lines=True)}", err=True)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Stands in for `warnings.showwarning`, to leave out the file and the line of code."""
    warn(str(message))


@contextlib.contextmanager
def _reported(verbose: bool) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.showwarning = _show_warning
            yield
    except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        click.echo(printable(f"error: {as_error(error)}", lines=True), err=True)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UsageError) else 1)
