"""Refuses mistakes in config.json that transformers lets through, and finds the line of those it refuses.

The released manual promises both, and transformers does neither. The json module keeps no line numbers.
"""

import contextlib
import json
import math
import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from aotc.errors import BadConfig, BuildError
from aotc.hf.config import IGNORED
from aotc.hf.files import MAX_CONFIG_BYTES, ModelFiles
from aotc.platform.textfile import read_text

# Infinity is how a config says that there is no bound, as in Mamba's time_step_limit.
_BOUNDS = frozenset({"limit", "max", "min", "clip"})
# transformers reads these under other names.
_RENAMED = {"rope_theta": None, "rope_scaling": None, "torch_dtype": None}
_MOST_LINES = 4
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"|[\w.+-]+)(\s*:)?|[{}\n]')


class _Field(NamedTuple):
    """A string, number, bool or null, the names of the fields that it lies within, and its line."""

    names: tuple[str, ...]
    value: str | float | None
    line: int


def check_numbers(files: ModelFiles) -> None:
    """Refuses NaN, infinity where it is no bound, and text in place of one of RoPE's numbers."""
    for field in _fields(files):
        # transformers saves what JSON has no number for as {"__float__": "NaN"}.
        names, value = field.names, field.value
        if names[-1] == "__float__" and value in ("NaN", "Infinity", "-Infinity"):
            names, value = names[:-1], float(str(value))
        if not names or not IGNORED.isdisjoint(names):
            continue
        is_bound = not _BOUNDS.isdisjoint(names[-1].split("_"))
        is_rope = any(name.startswith("rope_") for name in names) and names[-1].endswith(("theta", "factor"))
        if (isinstance(value, str) and is_rope) or (
            isinstance(value, float) and (math.isnan(value) or (math.isinf(value) and not is_bound))
        ):
            raise BuildError(
                f"{_place(files, [field.line])}: {'.'.join(names)} cannot be {value!r:.80}",
                "give a finite number, with no quotes",
            )


def check_names(files: ModelFiles, read: dict[str, Any]) -> None:
    """Refuses a field in another spelling, which transformers left at its default when it made `read`."""
    for names, meant in _misspelt(files.config, _RENAMED | read, ()):
        lines = [field.line for field in _fields(files) if field.names[: len(names)] == names]
        raise BuildError(
            f"{_place(files, lines[:1])}: transformers ignores {'.'.join(names)!r:.80}",
            f"write it as {meant}",
        )


@contextlib.contextmanager
def naming_lines(files: ModelFiles) -> Iterator[None]:
    """Puts the file, and the lines that can be told, before the message of a `BadConfig`."""
    try:
        yield
    except BadConfig as error:
        raise BuildError(f"{_place(files, _blamed(files, error))}: {error.message}", error.hint) from error


def _blamed(files: ModelFiles, error: BadConfig) -> list[int]:
    """The lines of the values that an error quotes, else of the fields that it or its line of code names."""
    fields = [field for field in _fields(files) if field.names[0] not in ("id2label", "label2id")]
    cause = error.__cause__
    said = str(cause or error.message)
    frames = traceback.extract_tb(cause.__traceback__) if cause else []
    quoted = [field for field in fields if isinstance(field.value, str) and repr(field.value) in said]
    named = [field for field in fields if _mentions(said, field)]
    in_code = [field for field in fields if frames and _mentions(frames[-1].line or "", field)]
    blamed = [field for field in quoted if field in named] or quoted or named or in_code
    lines = sorted({field.names: field.line for field in reversed(blamed)}.values())
    return lines if len(lines) <= _MOST_LINES else []


def _mentions(text: str, field: _Field) -> bool:
    words = _usual(field.names[-1]).removeprefix("num_").split("_")
    return bool(re.search(rf"\b(num_)?{'[_ ]'.join(map(re.escape, words))}\b", text, re.IGNORECASE))


def _misspelt(
    given: dict[str, Any], read: object, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], str]]:
    if not isinstance(read, dict):
        return
    for name, value in given.items():
        meant = _usual(name)
        if meant not in given and meant in read and read[meant] != value:
            yield (*path, name), meant
        elif isinstance(value, dict):
            yield from _misspelt(value, read.get(name), (*path, name))


def _usual(name: str) -> str:
    return re.sub(r"[-\s]", "_", name.strip().lower())


def _fields(files: ModelFiles) -> Iterator[_Field]:
    """Each plain value in config.json, which is known to be valid JSON."""
    names: list[str] = []
    line = 1
    for token in _JSON_TOKEN.finditer(read_text(files.need("config.json"), MAX_CONFIG_BYTES)):
        if token[0] == "{":
            names.append("")
        elif token[0] == "}":
            names.pop()
        elif token[2]:
            names[-1] = json.loads(token[1])
        elif token[1]:
            yield _Field(tuple(names), json.loads(token[1]), line)
        line += token[0].count("\n")


def _place(files: ModelFiles, lines: list[int]) -> str:
    noun = "lines" if len(lines) > 1 else "line"
    where = f", {noun} {' and '.join(map(str, lines))}" if lines else ""
    return f"{files.need('config.json')}{where}"
