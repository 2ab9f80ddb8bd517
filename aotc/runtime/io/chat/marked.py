"""Answers that are reasoning between two markers, then text, and then calls. Each part is optional."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from aotc.runtime.io.chat.calls import CallSyntax
from aotc.runtime.io.chat.lark import SPACE, Lark
from aotc.runtime.io.chat.literals import unfinished
from aotc.runtime.io.chat.options import ChatOptions
from aotc.runtime.io.chat.replies import Parts


class Markers(NamedTuple):
    """What stands before and after reasoning."""

    open: str
    close: str


# Templates drop reasoning from a chat's history, so these cannot be learnt as calls are.
_CONVENTIONS = (
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel>thought", "<channel|>"),
    Markers("<seed:think>", "</seed:think>"),
)


def reasoning_markers(template: str) -> Markers | None:
    """The markers that the source of a chat template uses, if any."""
    return next((markers for markers in _CONVENTIONS if markers.close in template), None)


class _Place(Enum):
    START = auto()
    REASONING = auto()
    AFTER_REASONING = auto()
    TEXT = auto()
    CALLS = auto()


@dataclass(frozen=True)
class MarkedReply:
    """`prompt_end` is the text of its last tokens, since a template may open the reasoning itself."""

    markers: Markers | None
    calls: CallSyntax | None
    options: ChatOptions
    prompt_end: str
    tags: Mapping[str, int]
    kept: frozenset[int]

    @property
    def first_place(self) -> _Place:
        end = self.prompt_end.rstrip()
        if self.markers and end.endswith(self.markers.open):
            return _Place.REASONING
        if self.options.continues:
            return _Place.TEXT
        return _Place.AFTER_REASONING if self.markers and end.endswith(self.markers.close) else _Place.START

    def splitter(self) -> "_Splitter":
        return _Splitter(self)

    def grammar(self, answer: str | None) -> str | None:
        options, calls, lark = self.options, self.calls, Lark(self.tags)
        if not (answer or options.must_call or any(tool.strict for tool in options.tools)):
            return None
        choices = [lark.rule(answer)] if answer and not options.must_call else []
        if calls:
            rest = lark.rule(calls.grammar(lark, options.tools, options.parallel))
            if answer or options.must_call:
                choices.append(f"{lark.literal(calls.opener)} {rest}")
            elif calls.opener:
                choices += [f"{lark.text_through(calls.opener)} {rest}", lark.text_without(calls.opener)]
            else:
                choices += [rest, r"/\s*[^{\s](?s:.*)/"]
        start = lark.rule(" | ".join(choices))
        if self.markers and self.first_place in (_Place.START, _Place.REASONING):
            reasoning = f"{lark.text_through(self.markers.close)} {SPACE}"
            if self.first_place is _Place.START:
                reasoning = f"({lark.literal(self.markers.open)} {reasoning})?"
            start = f"{reasoning} {start}"
        return lark.grammar(start)


class _Splitter:
    """Holds back what may be the start of a marker, and white space that may turn out to stand beside one."""

    def __init__(self, reply: MarkedReply) -> None:
        self._markers, self._calls, self._options = reply.markers, reply.calls, reply.options
        self._place, self._held = reply.first_place, ""
        self._has_reasoned = self._has_text = False

    def feed(self, text: str) -> Parts:
        self._held += text
        if self._place is _Place.START:
            self._start()
        reasoning = self._reasoning() if self._place is _Place.REASONING else ""
        if self._place is _Place.AFTER_REASONING:
            self._held = self._held.lstrip()
            if self._held:
                self._start_text()
        return Parts(self._text() if self._place is _Place.TEXT else "", reasoning)

    def finish(self) -> Parts:
        held, self._held = self._held, ""
        if self._place is _Place.REASONING:
            return Parts(reasoning=held.rstrip())
        if self._place is not _Place.CALLS or self._calls is None:
            return Parts(held)
        calls, text = self._calls.read(held, self._options.tools)
        if calls and text and self._has_text:
            text = f"\n{text}"
        return Parts(text, "", tuple(calls if self._options.parallel else calls[:1]))

    def _start(self) -> None:
        text, marker = self._held.lstrip(), self._markers.open if self._markers else ""
        if marker and text.startswith(marker):
            self._place, self._held = _Place.REASONING, text[len(marker) :]
        elif not marker.startswith(text):
            self._start_text()

    def _start_text(self) -> None:
        bare = self._calls is not None and not self._calls.opener
        self._place = _Place.CALLS if bare and self._held.lstrip()[0] == "{" else _Place.TEXT

    def _reasoning(self) -> str:
        assert self._markers
        if not self._has_reasoned:
            self._held = self._held.lstrip()
        text, found = self._up_to(self._markers.close)
        self._has_reasoned |= bool(text)
        if found:
            self._place = _Place.AFTER_REASONING
            self._held = self._held.partition(self._markers.close)[2]
        return text

    def _text(self) -> str:
        if self._calls is None or not self._calls.opener:
            text, self._held = self._held, ""
            return text
        text, found = self._up_to(self._calls.opener)
        self._has_text |= bool(text)
        if found:
            self._place = _Place.CALLS
        return text

    def _up_to(self, marker: str) -> tuple[str, bool]:
        """Takes what surely comes before `marker` and its white space, and says whether that is there."""
        held, place = self._held, self._held.find(marker)
        text = held[: place if place >= 0 else len(held) - unfinished(held, marker)].rstrip()
        self._held = held[len(text) :]
        return text, place >= 0
