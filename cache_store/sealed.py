"""JSON objects that carry their format and a checksum of their own bytes."""

import hashlib
import json
import re
from typing import Any

from cache_store.errors import Invalid, TooNew

FORMAT = 1

_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{64})",\n')


def seal(fields: dict[str, Any]) -> bytes:
    """Equal fields give equal bytes. The first line holds the sha256 of all the others."""
    text = json.dumps({**fields, "format": FORMAT}, indent=1, sort_keys=True)
    rest = text.removeprefix("{\n").encode() + b"\n"
    return b'{"checksum": "%s",\n%s' % (hashlib.sha256(rest).hexdigest().encode(), rest)


def unseal(data: bytes) -> dict[str, Any]:
    """The fields that were sealed, or Invalid."""
    try:
        fields = json.loads(data.decode())
    except (ValueError, RecursionError):
        raise Invalid("is not valid JSON") from None
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise Invalid("does not say what format it has")
    first = _FIRST_LINE.match(data)
    # A later format may do without this line. One that has it must match, or a flipped bit would look newer.
    matches = first and hashlib.sha256(data[first.end() :]).hexdigest() == first[1].decode()
    if not matches and (first or version <= FORMAT):
        raise Invalid("does not match its own checksum")
    if version > FORMAT:
        raise TooNew(f"has format {version}, and this version of aotc reads only format {FORMAT}")
    return fields
