"""Turns tokens into text as they come, in time that is proportional to their number.

The manual promises that the parts join to what `decode` gives. tokenizers' `DecodeStream` cannot keep that
promise for a tokenizer that tidies spaces or decodes in Python.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

# Tokens that have given no text are decoded again once they have grown by this fraction. Short runs, as of
# one character's bytes, are so decoded at every token, and a long run costs a few times its length.
_GROWTH = 1 / 8


def stream_text(
    ids: Iterable[int], decode: Callable[[Sequence[int]], str], unsettled: tuple[str, ...]
) -> Iterator[str]:
    """Yields parts of `decode(ids)`. Text with an `unsettled` ending waits for the next token."""
    window: list[int] = []
    given = 0  # tokens at the start of the window, whose text is out already
    shown = ""
    due = 0
    for token in ids:
        window.append(token)
        if len(window) < due:
            continue
        text = decode(window)
        if len(text) > len(shown) and not text.endswith(unsettled):
            yield text[len(shown) :]
            # A token's text depends on what precedes it, so the last part stays as context.
            window = window[given:]
            given, shown = len(window), decode(window)
        due = len(window) + int((len(window) - given) * _GROWTH)
    if rest := decode(window)[len(shown) :]:
        yield rest
