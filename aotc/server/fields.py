"""Reads the fields of a request, and refuses those that nothing has read."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from aotc.server.refusals import Refusal

T = TypeVar("T")
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
    bytes: "a file",
}


class Fields:
    """A JSON object whose fields are taken one at a time. A field that is null counts as absent."""

    def __init__(self, given: object, path: str = "") -> None:
        if not isinstance(given, dict):
            raise Refusal(f"{path or 'the body'} must be a JSON object", path or None)
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...

    @overload
    def take(self, name: str, kind: tuple[type, ...]) -> Any: ...

    def take(self, name: str, kind: type | tuple[type, ...]) -> Any:
        """The field's value, which must be of this kind or of one of these, or None."""
        kinds = kind if isinstance(kind, tuple) else (kind,)
        value = self._left.pop(name, None)
        if value is None or type(value) in kinds or (type(value) is int and float in kinds):
            return value
        if int in kinds and type(value) is float and value.is_integer():
            return int(value)
        wanted = " or ".join(_KINDS[each] for each in kinds)
        raise self.refusal(name, f"must be {wanted}, not {_KINDS[type(value)]}")

    @overload
    def need(self, name: str, kind: type[T]) -> T: ...

    @overload
    def need(self, name: str, kind: tuple[type, ...]) -> Any: ...

    def need(self, name: str, kind: Any) -> Any:
        """As `take`, for a field that must be there."""
        if name not in self._left:
            raise self.refusal(name, "is missing")
        return self.take(name, kind)

    def count(self, name: str, least: int, most: int | None = None) -> int | None:
        """A whole number within these bounds, or None."""
        value = self.take(name, int)
        if value is not None and (value < least or (most is not None and value > most)):
            raise self.refusal(name, f"must be from {least} {'up' if most is None else f'to {most}'}")
        return value

    def choice(self, name: str, *allowed: str) -> str:
        """One of these words. The first is the default."""
        value = self.take(name, str)
        if value is not None and value not in allowed:
            raise self.refusal(name, f"must be {' or '.join(allowed)} on this server, not {value!r:.80}")
        return value or allowed[0]

    def inner(self, name: str) -> "Fields":
        """The fields of an object, which has none if it is absent."""
        return Fields(self._left.pop(name, {}), self._prefix + name)

    def finish(self, ignored: tuple[str, ...] = (), off: Mapping[str, object] | None = None) -> None:
        """Refuses any field that is left, unless it changes no answer or has the value that turns it off."""
        for name, value in self._left.items():
            if name in ignored or (off and name in off and value == off[name]):
                continue
            but = f", except as {json.dumps(off[name])}" if off and name in off else ""
            raise self.refusal(name[:80], f"is not implemented by this server{but}", "unsupported_parameter")

    def refusal(self, name: str, fault: str, code: str | None = None) -> Refusal:
        """A 400 that names a field."""
        return Refusal(f"{self._prefix}{name} {fault}", self._prefix + name, code=code)


def texts_or_ids(fields: Fields, name: str) -> list[str | list[int]]:
    """The items of a field that holds a string or token ids, or a list of either."""
    given = fields.need(name, (str, list))
    items = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
    if not items or not all(items):
        raise fields.refusal(name, "is empty, or has an empty item")
    if not all(isinstance(item, str) or _is_ids(item) for item in items):
        raise fields.refusal(name, "must be a string, a list of token ids, or a list of either")
    return items


def _is_ids(item: object) -> bool:
    return isinstance(item, list) and set(map(type, item)) == {int} and max(map(abs, item)) < 1 << 31
