"""Shows progress on stderr: a bar on a terminal, and one plain line a step in a log."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from aotc.cli.common import warn
from aotc.cli.text import printable
from aotc.events import Progress

if TYPE_CHECKING:
    import rich.progress


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    """The Progress that suits stderr. Print results once it has closed."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb" or os.environ.get("CI"):
        yield _Lines()
        return
    from rich import console, progress

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[item]}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        yield _Bar(display)


class _Lines:
    def stage(self, text: str) -> None:
        click.echo(printable(text), err=True)

    def advance(self, done: int, total: int, text: str) -> None:
        click.echo(f"[{done}/{total}] {printable(text)}", err=True)

    def warn(self, text: str) -> None:
        warn(text)


class _Bar:
    def __init__(self, display: "rich.progress.Progress") -> None:
        self._display = display
        self._task = display.add_task("", total=None, item="")

    def stage(self, text: str) -> None:
        finished, self._task = self._task, self._display.add_task(printable(text), total=None, item="")
        self._display.remove_task(finished)

    def advance(self, done: int, total: int, text: str) -> None:
        self._display.update(
            self._task, completed=done, total=total, item=f"{done}/{total} {printable(text):.50}"
        )

    def warn(self, text: str) -> None:
        self._display.console.out(f"warning: {printable(text, lines=True)}", highlight=False)
