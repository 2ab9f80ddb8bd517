"""`/v1/completions`."""

import asyncio
import codecs
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from aotc.runtime.io.completion import Completion, Logprob
from aotc.server import limits
from aotc.server.endpoints import Answer, to_json
from aotc.server.fields import Fields, texts_or_ids
from aotc.server.generation import Generation
from aotc.server.options import IGNORED, OFF, read_delivery, read_options
from aotc.server.prompts import Prompts
from aotc.server.replies import reply
from aotc.server.tokens import TokenTexts, finite
from aotc.server.visits import Visit

_DEFAULT_TOKENS = 16
_OFF = {**OFF, "suffix": "", "add_special_tokens": True}


async def completions(generation: Generation, fields: Fields, visit: Visit) -> Answer:
    """Continues each of a request's prompts, which are tokenized as they stand."""
    delivery, options = read_delivery(fields), read_options(fields)
    items = texts_or_ids(fields, "prompt")
    most, echoes = fields.count("max_tokens", 0), fields.take("echo", bool)
    options["max_new_tokens"] = _DEFAULT_TOKENS if most is None else most
    if (top := fields.count("logprobs", 0, limits.TOP_LOGPROBS)) is not None:
        options |= {"logprobs": top, "prompt_logprobs": top} if echoes else {"logprobs": top}
    if echoes and generation.context is None:
        raise fields.refusal("echo", "is not implemented for an encoder-decoder")
    fields.finish(IGNORED, _OFF)
    for item in items:
        generation.check_text(item if isinstance(item, str) else "", "prompt")
    feeds, ids = await generation.start(Prompts(items, options), delivery.choices, visit)
    decode = generation.model.decode

    def echo(item: object, row: list[int]) -> _Echo:
        return _Echo(item if isinstance(item, str) else decode(row), row)

    echoed: Sequence[_Echo | None] = [None for _ in items]
    if echoes:
        echoed = await asyncio.to_thread(lambda: list(map(echo, items, (row.tolist() for row in ids))))
    # An encoder-decoder's answer continues no text, and one that keeps to a grammar loses no space.
    loses_space = generation.context is not None and not options.keys() & {"json_schema", "regex"}
    choices = []
    for index in range(len(feeds)):
        place = index // delivery.choices
        gap = partial(_gap, decode, int(ids[place][-1])) if loses_space else None
        choices.append(_Choice(index, generation.tokens, echoed[place], gap, top is not None))
    head = {"id": f"cmpl-{visit.id}", "object": "text_completion", "created": int(time.time())}
    return await reply(generation, feeds, choices, {**head, "model": generation.name}, delivery, visit)


@dataclass(frozen=True)
class _Echo:
    """A prompt that is to come before its answer."""

    text: str
    ids: list[int]


def _gap(decode: Callable[[Sequence[int]], str], last: int, first: int) -> str:
    """The space after a prompt's `last` token that the answer's `first` loses when it is decoded alone."""
    return " " if decode([last, first]) == f"{decode([last])} {decode([first])}" else ""


class _Choice:
    """Writes one choice of a text completion. `gap` gives what goes before its first token."""

    def __init__(
        self,
        index: int,
        tokens: TokenTexts,
        echo: _Echo | None,
        gap: Callable[[int], str] | None,
        has_logprobs: bool,
    ) -> None:
        self._index, self._tokens, self._echo, self._gap = index, tokens, echo, gap
        self._offsets = _Offsets() if has_logprobs else None

    def whole(self, answer: Completion) -> Mapping[str, object]:
        text, logprobs = answer.text or "", None
        scored: list[tuple[int, Logprob | None]] = [(each.token_id, each) for each in answer.logprobs or ()]
        if self._gap and answer.token_ids:
            text, self._gap = self._gap(answer.token_ids[0]) + text, None
        if echo := self._echo:
            self._echo, text = None, echo.text + text
            scored[:0] = zip(echo.ids, answer.prompt_logprobs or (), strict=False)
        if offsets := self._offsets:
            offsets.extend(text)
            logprobs = {
                "tokens": [self._tokens[token][0] for token, _ in scored],
                "token_logprobs": [each and finite(each.logprob) for _, each in scored],
                "top_logprobs": [each and self._top(each) for _, each in scored],
                "text_offset": [offsets.place(self._tokens[token][1]) for token, _ in scored],
            }
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": answer.finish_reason,
        }

    def chunks(self, part: Completion) -> list[str]:
        if part.finish_reason or self._gap or self._echo or self._offsets:
            return [to_json(self.whole(part))]
        # Nearly every token comes this way, which takes a tenth of the time.
        return [f'{{"index":{self._index},"text":{to_json(part.text)},"logprobs":null,"finish_reason":null}}']

    def _top(self, chosen: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in (*chosen.top.items(), (chosen.token_id, chosen.logprob)):
            top.setdefault(self._tokens[token][0], finite(logprob))
        return top


class _Offsets:
    """Finds where each token starts in a text, which leaves out special tokens and may come after its own."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def extend(self, text: str) -> None:
        self._text += text

    def place(self, token: bytes) -> int:
        start, spelt = self._at, self._decoder.decode(token)
        for form in (spelt, spelt.removeprefix(" ")):
            if form.startswith(self._text[start : start + len(form)]):
                self._at += len(form)
                break
        return start
