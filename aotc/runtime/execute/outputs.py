"""The result of a call whose eager model returns a transformers output class."""

from typing import Any


class Output(dict[str, Any]):
    """A dict whose keys are attributes too, and whose values can be taken by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this output has no {name}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]
