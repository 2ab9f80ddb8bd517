"""Turns tokens into text as they come, in time that is proportional to their number.

The manual promises that the parts join to what `decode` gives. tokenizers' `DecodeStream` cannot keep that
promise for a tokenizer that tidies spaces or decodes in Python.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

# Tokens that have given no text are decoded again once they have grown by this fraction. Short runs, as of
# one character's bytes, are so decoded at every token, and a long run costs a few times its length.
_GROWTH = 1 / 8


class TextStream:
    """The text of one answer, in parts. Text with an `unsettled` ending waits for the next token.

    `waiting` is that text as it stands. The `skipped` tokens have none.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        unsettled: tuple[str, ...],
        skipped: Collection[int] = (),
    ) -> None:
        self._decode, self._unsettled, self._skipped = decode, unsettled, skipped
        self._window: list[int] = []
        self._given = 0  # tokens at the start of the window, whose text is out already
        self._shown = 0  # the length of that text
        self._due = 0
        self.waiting = ""

    def add(self, tokens: Iterable[int]) -> str:
        """The text that these further tokens settle."""
        window = self._window
        window += [token for token in tokens if token not in self._skipped]
        if len(window) < self._due:
            return ""
        text = self._decode(window)
        new = text[self._shown :]
        if text.endswith(self._unsettled):
            self.waiting, new = new, ""
        elif new:
            # A token's text depends on what precedes it, so the last part stays as context.
            del window[: self._given]
            self._given, self._shown, self.waiting = len(window), len(self._decode(window)), ""
        self._due = len(window) + int((len(window) - self._given) * _GROWTH)
        return new

    def finish(self, tokens: Iterable[int] = ()) -> str:
        """All the text that is left, given any last tokens."""
        self._window += [token for token in tokens if token not in self._skipped]
        return self._decode(self._window)[self._shown :]

    def follow(self, ids: Iterable[int]) -> Iterator[str]:
        """Yields the parts of the text of `ids`."""
        for token in ids:
            if part := self.add((int(token),)):
                yield part
        if rest := self.finish():
            yield rest
