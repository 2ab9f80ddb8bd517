"""Takes examples from the manual."""

import re

from aotc.api import building
from aotc.cache.query import list_builds
from tests.support.processes import ROOT


def blocks_under(page, heading):
    """The code blocks between this heading and the next."""
    sections = re.split(r"^##+ (.*)\n", (ROOT / "docs" / f"{page}.md").read_text(), flags=re.MULTILINE)
    return re.findall(r"```\w+\n(.*?)```", sections[sections.index(heading) + 1], re.DOTALL)


def only_trace(monkeypatch):
    """Makes every build one at -O0."""
    monkeypatch.setattr(building, "list_builds", lambda given, file: list_builds(given | {"level": 0}, file))
