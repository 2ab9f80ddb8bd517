"""The fixed text that a chat template writes around an answer's parts."""

import itertools
import re

# A tag is never cut, since it may be one token.
_ATOM = re.compile(r"<[^<>\n]*>|\[[A-Z_/]+\]|.", re.DOTALL)


def atoms(text: str) -> list[str]:
    """The tags of `text`, and the characters between them."""
    return _ATOM.findall(text)


def common_start(first: str, second: str) -> str:
    """The atoms that both texts begin with."""
    pairs = zip(atoms(first), atoms(second), strict=False)
    return "".join(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def loose(text: str) -> str:
    """A pattern for `text` with any white space before and between its atoms, since models vary that."""
    return "".join(rf"\s*{re.escape(atom)}" for atom in atoms(text) if not atom.isspace())


def between(text: str, before: str, after: str) -> str:
    """What lies between the first `before` and the next `after`. Both must be there."""
    start = text.index(before) + len(before)
    return text[start : text.index(after, start)]


def unfinished(text: str, marker: str) -> int:
    """How many characters at the end of `text` could be the beginning of `marker`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return 0 if start < 0 else len(text) - start
