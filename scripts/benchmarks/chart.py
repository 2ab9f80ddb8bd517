"""Draws docs/speed.svg from a table in docs/performance.md, so that each figure is written once.

It needs matplotlib.
"""

from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
# How the table's header starts. Its other cells are batch sizes, and a row's are times and shares.
HEADER = "| weights | bits | GB | batch 1 |"
# Formats of as many bits have shades of one colour.
COLOURS = {"16": "Greys", "8": "Blues", "4": "Oranges"}
MARKERS = "os^Dv"
# The least distance between two labels, in points of share.
LABEL_GAP = 3.2


class Format(NamedTuple):
    """A row of the table, with its share of the limit at each batch size."""

    name: str
    bits: str
    shares: list[int]


def read_table(page: str) -> tuple[list[int], list[Format]]:
    """The batch sizes and the formats."""
    lines = takewhile(bool, page[page.index(HEADER) :].splitlines())
    header, _, *rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [int(cell.split()[-1]) for cell in header[3:]], [
        Format(name.replace("`", ""), bits, [int(cell.split()[-1].rstrip("%")) for cell in steps])
        for name, bits, _, *steps in rows
    ]


def spread(heights: dict[str, int]) -> dict[str, float]:
    """Moves labels down until none covers another."""
    placed: dict[str, float] = {}
    for name in sorted(heights, key=heights.__getitem__, reverse=True):
        placed[name] = min([heights[name], *(above - LABEL_GAP for above in placed.values())])
    return placed


def main() -> None:
    batches, formats = read_table((DOCS / "performance.md").read_text())
    # A fixed salt and no date, so that the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aotc", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    heights = spread({each.name: each.shares[-1] for each in formats})
    for bits, colours in COLOURS.items():
        for at, (name, _, shares) in enumerate(each for each in formats if each.bits == bits):
            colour = plt.colormaps[colours](0.95 - 0.11 * at)
            axes.plot(batches, shares, color=colour, marker=MARKERS[at], markersize=4)
            axes.text(batches[-1] * 1.08, heights[name], name, color=colour, va="center")
    axes.set_xscale("log", base=2)
    axes.set_xticks(batches, list(map(str, batches)))
    axes.set(xlabel="batch size", ylabel="share of the limit, %", ylim=(0, 100))
    axes.set_title("A decode step of Llama-3.1-8B on one H100, in each format of its weights", loc="left")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
