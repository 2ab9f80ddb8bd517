"""Reads and writes the manual's table of causal model types, which has a row for each result."""

import re
from collections import defaultdict

MATCHES = "matches eager"
_HEADER = "| result | count | `model_type` |\n| --- | --- | --- |\n"
_TABLE = re.compile(re.escape(_HEADER) + r"((?:\|.*\n)*)")


def read_results(page):
    """The result of each type that the table in the text `page` lists."""
    rows = [line.strip("| ").split(" | ") for line in _TABLE.search(page)[1].splitlines()]
    return {kind: result for result, _, kinds in rows for kind in re.findall(r"`(.+?)`", kinds)}


def with_results(page, results):
    """`page` with these results in its table. Every other type keeps the result that it has there."""
    groups = defaultdict(list)
    for kind, result in sorted((read_results(page) | results).items()):
        groups[result].append(f"`{kind}`")
    order = sorted(groups, key=lambda result: (result != MATCHES, -len(groups[result]), result))
    rows = [f"| {result} | {len(groups[result])} | {', '.join(groups[result])} |\n" for result in order]
    return _TABLE.sub(lambda _: _HEADER + "".join(rows), page)


def cause(message):
    """An error's message without what differs from model to model, so that each cause has one row."""
    text = message.rpartition("cannot be served: ")[2].partition("\n")[0]
    text = re.sub(r" \(.*\)| in \w+(\.\w+)+| at /\S+", "", text)
    text = re.sub(r"^[A-Z]\w*[a-z0-9][A-Z]\w*", "a layer", text)
    return text.replace("|", "/").replace("`", "")[:160].strip()
