"""Reads text and JSON files, with errors that name the file. `json` takes care of a BOM and of UTF-16."""

import json
from pathlib import Path
from typing import Any

from aotc.errors import Error


def read_text(path: Path, limit: int, error: type[Error] = Error) -> str:
    """The text of a file of at most `limit` bytes. Trouble is raised as `error`."""
    return decode_text(read_bytes(path, limit, error), path, error)


def read_bytes(path: Path, limit: int, error: type[Error] = Error) -> bytes:
    """The bytes of a file that has at most `limit`."""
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
    return data


def decode_text(data: bytes, path: Path, error: type[Error] = Error) -> str:
    """The text in `data`, which was read from `path`."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        raise _not_text(path, cause, error) from cause


def read_json(path: Path, limit: int) -> Any:
    """The contents of a JSON file of at most `limit` bytes."""
    return parse_json(read_bytes(path, limit), path)


def parse_json(data: bytes, path: Path) -> Any:
    """The JSON in `data`, which was read from `path`."""
    try:
        return json.loads(data)
    except json.JSONDecodeError as cause:
        raise Error(
            f"{path}, line {cause.lineno}: this is not valid JSON ({cause.msg})", "mend it, or copy it again"
        ) from cause
    except UnicodeDecodeError as cause:
        raise _not_text(path, cause, Error) from cause
    except (ValueError, RecursionError) as cause:
        raise Error(f"{path} is nested too deeply or holds too long a number", "copy it again") from cause


def _not_text(path: Path, cause: UnicodeDecodeError, error: type[Error]) -> Error:
    line = cause.object[: cause.start].count(b"\n") + 1
    return error(f"{path}, line {line}: this is not {cause.encoding.upper()} text", "save it as UTF-8")
