"""What a request needs in order to read one answer: its splitter, and a grammar if it must have a shape."""

from typing import NamedTuple, Protocol

from aotc.runtime.io.completion import ToolCall


class Parts(NamedTuple):
    """What some more of an answer adds to each of its parts."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Splitter(Protocol):
    """Splits one answer as it comes. The parts that it gives do not depend on how the text was cut."""

    def feed(self, text: str) -> Parts:
        """What can be given out so far."""

    def finish(self) -> Parts:
        """The rest, with the calls. A call that is unfinished or not well formed is given as text."""


class Reply(Protocol):
    """The format of the answer to one prompt."""

    @property
    def kept(self) -> frozenset[int]:
        """The special tokens that must be left in the text that the splitter gets."""

    def splitter(self) -> Splitter:
        """A new splitter."""

    def grammar(self, answer: str | None) -> str | None:
        """A Lark grammar, or None for any text. `answer` is an expression that the text must match."""
