"""Reads text and JSON files as editors save them: with or without a BOM, in UTF-8, 16 or 32."""

import json
from pathlib import Path
from typing import Any

from aotc.bundle.errors import Error


def read_text(path: Path, limit: int, error: type[Error] = Error) -> str:
    """The text of a file of at most `limit` bytes. Trouble is raised as `error`."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as cause:
        raise error(
            f"{path} cannot be read: {cause.strerror}", "check the path and its permissions"
        ) from cause
    if len(data) > limit:
        raise error(
            f"{path} is larger than the limit of {limit >> 10:,} KiB", "check that it is the right file"
        )
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data[: cause.start].count(b"\n") + 1
        raise error(
            f"{path}, line {line}: this is not {encoding.upper()} text", "save it as UTF-8"
        ) from cause


def read_json(path: Path, limit: int) -> Any:
    """The contents of a JSON file of at most `limit` bytes."""
    try:
        return json.loads(read_text(path, limit))
    except json.JSONDecodeError as cause:
        raise Error(
            f"{path}, line {cause.lineno}: this is not valid JSON ({cause.msg})", "mend it, or copy it again"
        ) from cause
    except (ValueError, RecursionError) as cause:
        raise Error(f"{path} is nested too deeply or holds too long a number", "copy it again") from cause
