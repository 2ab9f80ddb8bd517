"""What every command shares: the common options, how failures are reported, and the exit codes."""

import contextlib
import errno
import functools
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from aotc.cache.location import open_store
from aotc.cli.text import printable
from aotc.errors import Error, UsageError
from cache_store import StoreError

_OS_HINTS = {
    errno.ENOSPC: "free some space on that disk, then run the command again",
    errno.EDQUOT: "free some of this user's disk quota, then run the command again",
    errno.EROFS: "choose a writable place, as with --cache-dir",
    errno.EACCES: "check its permissions, or choose another place, as with --cache-dir",
}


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
    def wrapper(*, cache_dir: str | None, verbose: bool, **arguments: Any) -> None:
        with _reported(verbose):
            command(store=open_store(cache_dir), **arguments)

    return wrapper


def print_json(data: Any) -> None:
    """Prints a command's result for `--json`."""
    click.echo(json.dumps(data, indent=2))


def warn(text: str) -> None:
    """Prints a warning to stderr."""
    click.echo(f"warning: {printable(text, lines=True)}", err=True)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Stands in for `warnings.showwarning`, to leave out the file and the line of code."""
    warn(str(message))


def print_error(message: str, hint: str | None) -> None:
    """Prints a failure to stderr."""
    text = f"error: {message}\nhint: {hint}" if hint else f"error: {message}"
    click.echo(printable(text, lines=True), err=True)


@contextlib.contextmanager
def _reported(verbose: bool) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.showwarning = show_warning
            yield
    except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        print_error(*describe_failure(error))
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UsageError) else 1)


def describe_failure(error: BaseException) -> tuple[str, str | None]:
    """The sentence and the hint for any exception."""
    if isinstance(error, Error | StoreError):
        return error.message, error.hint
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "run the command again to go on; finished work is kept"
    trace = "run the command again with -v for the traceback"
    if isinstance(error, OSError) and error.errno and error.strerror:
        where = (
            f": {os.fsdecode(error.filename)}"
            if isinstance(error.filename, str | bytes | os.PathLike)
            else ""
        )
        return f"{error.strerror}{where}", _OS_HINTS.get(error.errno, trace)
    return f"{type(error).__name__}: {error}", trace
