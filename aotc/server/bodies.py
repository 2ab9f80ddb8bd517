"""Turns the bytes of a request into fields, from JSON or from a form."""

import itertools
import json
import math
from email.message import Message
from email.parser import BytesHeaderParser

from aotc.server import limits
from aotc.server.fields import Fields
from aotc.server.refusals import Refusal, check_limit

_PART_HEADER_BYTES = 8192
_NESTING = (dict, list)
_TOO_DEEP = f"the body has more than {limits.JSON_DEPTH} levels"


def json_fields(body: bytes, content_type: str) -> Fields:
    """The fields of a JSON object. The content type does not count, since `curl -d` calls it a form."""
    # Small values take up to 30 times their text's size in memory, and no other request runs meanwhile.
    if len(body) > limits.JSON_VALUES:
        marks = sum(map(body.count, (b",", b"[", b"{")))
        check_limit(marks, limits.JSON_VALUES, "commas and opening brackets", None, 413)
    try:
        given = json.loads(body, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise Refusal(_TOO_DEEP) from None
    level = [given]
    for _ in range(limits.JSON_DEPTH):
        inside = (each.values() if type(each) is dict else each for each in level if type(each) in _NESTING)
        if not (level := list(itertools.chain.from_iterable(inside))):
            return Fields(given)
    raise Refusal(_TOO_DEEP)


def form_fields(body: bytes, content_type: str) -> Fields:
    """The fields of a multipart form, as bytes for `file` and as text for the others.

    Starlette's parser is not used, because it writes a large file to disk.
    """
    header = Message()
    header["content-type"] = content_type
    boundary = header.get_boundary()
    if header.get_content_type() != "multipart/form-data" or not boundary:
        raise Refusal("the body must be multipart/form-data, as curl -F sends")
    _, *parts = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(), limits.FORM_FIELDS + 1)
    if not parts or not parts.pop().startswith(b"--"):
        raise Refusal(f"the form is cut short, or has more than {limits.FORM_FIELDS} fields")
    return Fields(dict(map(_form_field, parts)))


def _form_field(part: bytes) -> tuple[str, str | bytes]:
    head, gap, content = part.partition(b"\r\n\r\n")
    headers = BytesHeaderParser().parsebytes(head[:_PART_HEADER_BYTES].lstrip())
    name = headers.get_param("name", header="content-disposition")
    if not gap or not isinstance(name, str):
        raise Refusal("a part of the form has no name")
    return name.removesuffix("[]"), content if name == "file" else content.decode(errors="replace")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number
