"""Keeps a control token that somebody typed in a message from acting as one.

Before the template runs, a random word is put inside each typed token, so that the tokenizer cannot match
it. The word is taken out as the first step of normalizing, which is after matching. So the text gets the
tokens that it would have if the tokenizer had never heard of the control token.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tokenizers


class ControlTokens:
    """The special tokens of a tokenizer, and the added ones that its chat template writes.

    `added` has each added token by its id. `encode` is the tokenizer's own, with nothing added.
    """

    def __init__(
        self,
        added: Mapping[int, "tokenizers.AddedToken"],
        template: str,
        backend: "tokenizers.Tokenizer | None",
        encode: Callable[[str], list[int]],
    ) -> None:
        self._texts = {
            number: token.content
            for number, token in added.items()
            if len(token.content) > 1
            and (token.special or (token.content[0] in "<[" and token.content in template))
        }
        self._backend, self._encode = backend, encode
        self.ordinary = frozenset(text for number, text in self._texts.items() if not added[number].special)
        self._word = f"q{secrets.token_hex(12)}"
        self._known = frozenset(self._texts.values())
        self._lengths = sorted({len(text) for text in self._known}, reverse=True)
        starts = sorted({re.escape(text[:2]) for text in self._known})
        self._start = re.compile(f"(?={'|'.join(starts) or '(?!)'})")
        self._beginnings = frozenset(text[:stop] for text in self._known for stop in range(1, len(text)))

    def disarm(self, value: Any, spared: Collection[str] = ()) -> Any:
        """Plain data with the word in each control token of its strings, but for those that are `spared`."""
        if isinstance(value, dict):
            return {self.disarm(key, spared): self.disarm(item, spared) for key, item in value.items()}
        if isinstance(value, list):
            return [self.disarm(item, spared) for item in value]
        if not isinstance(value, str):
            return value
        cuts = [place + 1 for place, text in self._find(value) if text not in spared]
        # A template may join this string to the next, and they could then spell a token between them.
        end = len(value.rstrip())
        longest = min(end, self._lengths[0]) if self._lengths else 0
        if any(value[end - count : end] in self._beginnings for count in range(1, longest + 1)):
            cuts.append(end)
        return self._word.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, len(value)], strict=True))

    def occur_in(self, value: object) -> bool:
        """Whether `disarm` would change `value`."""
        return bool(self.disarm(value) != value)

    def restore(self, text: str) -> str:
        """`text` as it was typed."""
        return text.replace(self._word, "")

    def encode(self, text: str) -> list[int]:
        """The ids of a template's text, in which only the control tokens that are whole count as such."""
        whole, typed = self._find(text), self.restore(text)
        if len(self._find(typed)) == len(whole):
            ids = self._encode(typed)
            # A normalizer may make a control token of other text, as of the same in capitals.
            if sum(n in self._texts and n not in self._unknown for n in ids) <= len(whole):
                return ids
        if self._wary is None:
            return [number for part in text.split(self._word) for number in self._encode(part)]
        encoded, ids = self._wary.encode(text, add_special_tokens=False), []
        for number, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
            control = self._texts.get(number)
            if control is None or number in self._unknown or control in text[start:stop]:
                ids.append(number)
            else:  # The vocabulary itself has the token, as SentencePiece's do.
                ids += [token.id for letter in control for token in self._wary.model.tokenize(letter)]
        return ids

    def _find(self, text: str) -> list[tuple[int, str]]:
        """Each control token in `text` with its place. One pattern for thousands of them would be slow."""
        found = []
        for match in self._start.finditer(text):
            place = match.start()
            pieces = (text[place : place + length] for length in self._lengths)
            if piece := next((piece for piece in pieces if piece in self._known), None):
                found.append((place, piece))
        return found

    @cached_property
    def _unknown(self) -> frozenset[int]:
        """The token for text that the vocabulary lacks, which is special but which any text may give."""
        with suppress(Exception):  # tokenizers raises nothing narrower where there is no such token.
            return frozenset(self._encode("\U00013000"))
        return frozenset()

    @cached_property
    def _wary(self) -> "tokenizers.Tokenizer | None":
        """A copy of the backend that matches control tokens only in the raw text, and then drops the word."""
        if self._backend is None:
            return None
        import tokenizers

        saved = json.loads(self._backend.to_str())
        for token in saved["added_tokens"]:
            token["normalized"] &= token["id"] not in self._texts
        drop = {"type": "Replace", "pattern": {"String": self._word}, "content": ""}
        steps = [drop, *filter(None, [saved["normalizer"]])]
        saved["normalizer"] = {"type": "Sequence", "normalizers": steps}
        copy = tokenizers.Tokenizer.from_str(json.dumps(saved))
        copy.encode_special_tokens = self._backend.encode_special_tokens
        # Reading a backend numbers its added tokens afresh.
        added = self._backend.get_added_tokens_decoder()
        return copy if all(copy.token_to_id(t.content) == n for n, t in added.items()) else None
