"""How a process that is being timed answers: in marked lines of JSON, among whatever else it prints."""

import json
from collections.abc import Iterable
from typing import Any

MARK = "="


def send(**answer: object) -> None:
    """A failure is answered with an `error` and a `hint`."""
    print(MARK + json.dumps(answer), flush=True)


def receive(lines: Iterable[str] | None) -> dict[str, Any] | None:
    """The next answer in a process's output, or None if that ends first."""
    return next((json.loads(line.removeprefix(MARK)) for line in lines or () if line.startswith(MARK)), None)
