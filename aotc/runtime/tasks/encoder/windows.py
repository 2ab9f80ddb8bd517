"""Cuts a text of any length into overlapping windows, and says where in the text each token lies."""

from typing import NamedTuple

from aotc.errors import InputMismatch
from aotc.runtime.io.text import Encoded, Tokenizer

_MOST_OVERLAP = 128


class Token(NamedTuple):
    """A token of the text: its characters, and those of the whole word that the tokenizer took it from.

    `continues` says that it does not start a word. If the tokenizer marks no words, only a space does.
    """

    start: int
    end: int
    word_start: int
    word_end: int
    continues: bool


class Window(NamedTuple):
    """One input of the model. From its place `first` on, it holds these `tokens` of the text.

    `has_lead` says that it starts with a special token, such as `[CLS]`.
    """

    encoded: Encoded
    first: int
    tokens: list[Token]
    has_lead: bool


def split_windows(tokenizer: Tokenizer, text: str, question: str | None, limit: int | None) -> list[Window]:
    """Windows of up to `limit` tokens that cover `text`. Each has the special tokens, and any `question`."""
    encoding = tokenizer.encode_whole(text) if question is None else tokenizer.encode_whole(question, text)
    parts, ids, types = encoding.sequence_ids, encoding.ids, encoding.type_ids
    places = [place for place, part in enumerate(parts) if part == (0 if question is None else 1)]
    if question is not None and (0 not in parts or not question.strip()):
        raise InputMismatch("the question is empty", "pass some text")
    if not places or not text.strip():
        raise InputMismatch(f"the {'text' if question is None else 'context'} is empty", "pass some text")
    first, stop = places[0], places[-1] + 1
    offsets, words = encoding.offsets[first:stop], encoding.word_ids[first:stop]
    tokens = _tokens(tokenizer, text, ids[first:stop], offsets, words)
    room, overlap = len(tokens), 0
    if limit is not None and len(ids) > limit:
        room, overlap = limit - (len(ids) - len(tokens)), min(limit // 2, _MOST_OVERLAP)
    if room <= overlap:
        raise InputMismatch(
            f"the question has {parts.count(0)} tokens, which leaves too few of {limit} for the context",
            "shorten it",
        )

    def cut(values: list[int], start: int) -> list[int]:
        return values[:first] + values[first + start : min(first + start + room, stop)] + values[stop:]

    return [
        Window(
            Encoded(cut(ids, start), cut(types, start) if tokenizer.gives_token_types else None),
            first,
            tokens[start : start + room],
            has_lead=parts[0] is None,
        )
        for start in range(0, len(tokens) - overlap, room - overlap)
    ]


def _tokens(
    tokenizer: Tokenizer, text: str, ids: list[int], offsets: list[tuple[int, int]], words: list[int | None]
) -> list[Token]:
    spans: dict[int | None, tuple[int, int]] = {}
    for word, (start, end) in zip(words, offsets, strict=True):
        spans[word] = spans.get(word, (start, end))[0], end
    marks_subwords, unknown = tokenizer.marks_subwords, tokenizer.special_id("unk_token")
    tokens: list[Token] = []
    for number, word, (start, end) in zip(ids, words, offsets, strict=True):
        if marks_subwords:
            continues = bool(tokens) and spans[word][0] == tokens[-1].word_start
        else:
            continues = start > 0 and number != unknown and " " not in text[start - 1 : start + 1]
        # A tokenizer that splits no words takes the whole text for one.
        word_start, word_end = spans[word] if len(spans) > 1 or marks_subwords else (start, end)
        tokens.append(Token(start, end, word_start, word_end, continues))
    return tokens
