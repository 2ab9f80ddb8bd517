"""Reads the fields of a quantization config, and refuses those that no one has read."""

from collections.abc import Collection, Mapping
from typing import Any

from aotc.errors import BuildError

OTHER_CHECKPOINT = "use the model's unquantized checkpoint, or one in a format that aotc reads"


class Fields:
    """One JSON object, found at `path`. `kept` has what was read of it, less what is at its default."""

    def __init__(self, given: object, path: str) -> None:
        if not isinstance(given, Mapping):
            raise BuildError(f"{path} is {given!r:.80}, not a JSON object", "mend it, or copy it again")
        self.path, self._unread = path, dict(given)
        self.kept: dict[str, Any] = {}

    def take(self, name: str, kind: type, default: Any, *aliases: str) -> Any:
        """A field of this type, under its name or an older one. A null one is at its default."""
        found = [self._unread.pop(each, None) for each in (name, *aliases)]
        value = next((each for each in found if each is not None), default)
        if value is not default and type(value) is not kind:
            raise self.refusal(name, value)
        if value != default:
            self.kept[name] = value
        return value

    def choice(self, name: str, choices: Collection[Any], default: Any, *aliases: str) -> Any:
        """A field that has one of these values, in any case. It must be there unless `default` is one."""
        found = [self._unread.pop(each, None) for each in (name, *aliases)]
        given = next((each for each in found if each is not None), default)
        for value in choices:
            if str(value).lower() == str(given).lower():
                if value != default:
                    self.kept[name] = value
                return value
        raise self.refusal(name, given, choices)

    def names(self, name: str, *aliases: str) -> list[str]:
        """A list of modules' names or patterns, in any order, under its name and its older ones."""
        found = [entry for each in (name, *aliases) for entry in self.take(each, list, [])]
        for each in aliases:
            self.kept.pop(each, None)
        if not all(isinstance(each, str) for each in found):
            raise self.refusal(name, found)
        if found:
            self.kept[name] = sorted(set(found))
        return found

    def group_size(self, default: int, *aliases: str) -> int:
        """The inputs that share a scale, or 0 for all."""
        size = self.take("group_size", int, default, *aliases)
        if size < 1 and size != -1:
            raise self.refusal("group_size", size)
        return max(size, 0)

    def block(self, name: str, default: list[int]) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        sizes = self.take(name, list, default)
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(name, sizes)
        return sizes[0], sizes[1]

    def has(self, name: str) -> bool:
        """Whether a field that has not been read is there, if only as null."""
        return name in self._unread

    def peek(self, name: str) -> Any:
        """A field that has not been read, which stays so."""
        return self._unread.get(name)

    def finish(self, harmless: Collection[str] = ()) -> None:
        """Refuses any other field that is set, since it might change what the weights stand for."""
        for name, value in self._unread.items():
            if value and name not in harmless:
                raise BuildError(
                    f"{self.path}.{name} is {value!r:.80}, and aotc does not implement that field",
                    f"if it only records how the checkpoint was made, take it out; else {OTHER_CHECKPOINT}",
                )

    def refusal(self, name: str, value: object, choices: Collection[object] = ()) -> BuildError:
        """The error for a value that aotc does not implement."""
        known = ", ".join(str(each) for each in choices if each is not None)
        found = "is missing" if value is None else f"is {value!r:.80}, which aotc does not implement"
        return BuildError(f"{self.path}.{name} {found}{known and f': it reads {known}'}", OTHER_CHECKPOINT)
