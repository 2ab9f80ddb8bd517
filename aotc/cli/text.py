"""Formats sizes, counts and tables as plain text."""

from collections.abc import Iterable, Sequence

from rich.filesize import decimal


def printable(text: str, lines: bool = False) -> str:
    """`text` with what a terminal would act on written as escapes. `lines` keeps line breaks and tabs."""
    kept = "\n\t" if lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def size(count: int) -> str:
    """A number of bytes, as in `1.5 MB`."""
    return decimal(count)


def plural(count: int, noun: str) -> str:
    """A count with its noun, as in `2 pieces`."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> str:
    """Aligned columns. No cell is cut or wrapped, so that a key or a name can be copied and searched for."""
    # Not rich's tables: importing them takes 35 ms, and a command that only looks takes 250.
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)
