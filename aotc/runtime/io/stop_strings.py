"""Finds stop strings in text that comes in parts, wherever the tokens' boundaries fall."""

from collections.abc import Iterable, Sequence

from aotc.runtime.io.text_stream import TextStream


class StopWatcher:
    """Tells an engine which token completes one of `stops`."""

    def __init__(self, stream: TextStream, stops: Sequence[str]) -> None:
        self._stream, self._stops = stream, stops
        self._longest = max(map(len, stops))
        self._tail = ""

    def completes(self, tokens: Iterable[int]) -> bool:
        """Whether the text holds a stop string once these tokens are added."""
        settled = self._tail + self._stream.add(tokens)
        self._tail = settled[-self._longest :]
        # If the answer ends here, the text that waits stays as it is.
        text = settled + self._stream.waiting.rstrip("\ufffd")
        return any(stop in text for stop in self._stops)


class StopTrimmer:
    """Passes on the text before the first of `stops`, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._stopped = False

    def trim(self, part: str, is_last: bool) -> str:
        """The text that is now certain to come before any stop string."""
        if self._stopped:
            return ""
        text = self._held + part
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._stopped = True
            return text[: min(found)]
        end = len(text) if is_last else min(_start_of_beginning(text, stop) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_beginning(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
