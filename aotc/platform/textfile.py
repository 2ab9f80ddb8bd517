"""Reads text and JSON files as editors save them: with or without a BOM, in UTF-8, 16 or 32."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aotc.errors import Error

_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"|[\w.+-]+)(\s*:)?|[{}\n]')


class JsonField(NamedTuple):
    """A string, number, bool or null, the names of the fields that it lies within, and its line."""

    names: tuple[str, ...]
    value: Any
    line: int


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
    return parse_json(read_bytes(path, limit), path)


def parse_json(data: bytes, path: Path) -> Any:
    """The JSON in `data`, which was read from `path`."""
    try:
        return json.loads(decode_text(data, path))
    except json.JSONDecodeError as cause:
        raise Error(
            f"{path}, line {cause.lineno}: this is not valid JSON ({cause.msg})", "mend it, or copy it again"
        ) from cause
    except (ValueError, RecursionError) as cause:
        raise Error(f"{path} is nested too deeply or holds too long a number", "copy it again") from cause


def json_fields(text: str) -> Iterator[JsonField]:
    """Each plain value in `text`, which is valid JSON."""
    names: list[str] = []
    line = 1
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            names.append("")
        elif token[0] == "}":
            names.pop()
        elif token[2]:
            names[-1] = json.loads(token[1])
        elif token[1]:
            yield JsonField(tuple(names), json.loads(token[1]), line)
        line += token[0].count("\n")
