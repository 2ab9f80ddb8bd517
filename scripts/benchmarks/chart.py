"""Draws docs/speed.svg from the tables in docs/performance.md, so that each figure is written once.

It needs matplotlib.
"""

import re
from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
# The first cell of a row, and the title of its panel.
PANELS = {
    "decode, batch 1": "SmolLM2-135M, 2 CPU cores, batch 1",
    "decode, batch 8": "SmolLM2-135M, 2 CPU cores, batch 8",
    "beside llama.cpp, batch 1": "The same beside llama.cpp, batch 1",
    "beside llama.cpp, batch 8": "The same beside llama.cpp, batch 8",
    "llama-1b": "llama-1b, H100, batch 1",
    "llama-8b": "llama-8b, H100, batch 1",
}


def rates(page: str, label: str) -> dict[str, float]:
    """The rates in the row with that label, by the heading of their column."""
    for is_table, lines in groupby(page.splitlines(), lambda line: line.startswith("|")):
        table = [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]
        for row in table if is_table else []:
            if row[0] == label:
                cells = zip(table[0][1:], row[1:], strict=True)
                numbers = {name: re.fullmatch(r"([\d.]+)( tok/s)?", cell) for name, cell in cells}
                return {name: float(number[1]) for name, number in numbers.items() if number}
    raise SystemExit(f"performance.md has no row named {label!r}")


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    # A fixed salt and no date, so that the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aotc", "font.size": 9})
    figure, panels = plt.subplots(3, 2, figsize=(9, 4.8), layout="constrained")
    for axes, (label, title) in zip(panels.flat, PANELS.items(), strict=True):
        row = rates(page, label)
        colours = ["#1f6feb" if name == "aotc" else "#9aa4b2" for name in row]
        axes.bar_label(axes.barh(list(row), list(row.values()), color=colours), padding=3)
        axes.set_title(f"{title}: tok/s", loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
