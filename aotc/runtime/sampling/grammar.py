"""Keeps an answer within a JSON schema, a regular expression or a Lark grammar, with llguidance's masks."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from aotc.errors import Error, UsageError
from aotc.platform import host
from aotc.runtime.device import open_device
from aotc.runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    import llguidance
    import tokenizers

_MOST_REMEMBERED = 16
_FEW_ROWS = 4  # up to here, handing masks to other threads takes longer than making them


def lark_expression(params: SamplingParams) -> str | None:
    """What the settings ask an answer to match, as the right side of a rule in Lark."""
    if params.json_schema is not None:
        return f"%json {params.json_schema}"
    if params.regex is None:
        return None
    import llguidance

    return f"/{llguidance.regex_to_lark(params.regex)}/" if params.regex else '""'


def read_vocabulary(
    backend: "tokenizers.Tokenizer | None", size: int, end_tokens: Sequence[int]
) -> "Vocabulary | None":
    """A model's `size` tokens, unless its tokenizer is of a kind that llguidance cannot read."""
    if backend is None:
        return None
    import llguidance

    known = max(backend.get_vocab().values()) + 1
    # Given no end token, llguidance picks one, which a `Matcher` then ignores.
    ends = [token for token in end_tokens if 0 <= token < known] or None
    try:
        return Vocabulary(llguidance.LLTokenizer(backend.to_str(), n_vocab=max(size, known), eos_token=ends))
    except ValueError:
        return None


class Vocabulary:
    """The bytes of a model's tokens, against which grammars are compiled. Threads may share it."""

    def __init__(self, tokens: "llguidance.LLTokenizer") -> None:
        import llguidance

        self._tokens = tokens
        # Each optional property of an object takes four items.
        limits = llguidance.LLParserLimits(max_items_in_row=25_000, verbose_errors=False)

        @lru_cache(_MOST_REMEMBERED)
        def compiled(lark: str) -> "llguidance.LLMatcher":
            matcher = llguidance.LLMatcher(tokens, lark, log_level=0, limits=limits)
            # Some faults show only in a mask, and the first one is the slowest.
            matcher.compute_bitmask()
            return matcher

        self._compiled = compiled

    def grammar(self, lark: str, name: str) -> "Grammar":
        """Compiles a Lark grammar, which errors call `name`."""
        matcher = self._compiled(lark)
        if matcher.is_error():
            raise UsageError(
                f"{name} cannot be used: {_cause(matcher.get_error())}", "correct it, or make it simpler"
            )
        return Grammar(matcher, self._tokens)

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for."""
        return self._tokens.decode_bytes([token])

    def decode(self, ids: Sequence[int], kept: Collection[int] = ()) -> str:
        """The very text that a grammar matched, in which no tokenizer has tidied or dropped a space."""
        return self._tokens.decode_str(
            [token for token in ids if token in kept or not self._tokens.is_special_token(token)]
        )


class Grammar:
    """A compiled grammar, which any number of answers may follow."""

    def __init__(self, start: "llguidance.LLMatcher", tokens: "llguidance.LLTokenizer") -> None:
        self.start, self.model_ends = start, frozenset(tokens.eos_tokens)
        self.mask_bytes = (tokens.vocab_size + 31) // 32 * 4


class Matcher:
    """How far one answer has come in a grammar. It may end in one of `ends` only where it is complete."""

    def __init__(self, grammar: Grammar, ends: Collection[int]) -> None:
        self.mask_bytes, self.state = grammar.mask_bytes, grammar.start.deep_copy()
        self._ignored_ends = grammar.model_ends.difference(ends)
        self._added_ends = {end for end in ends if 0 <= end < 8 * self.mask_bytes} - grammar.model_ends

    def completes(self, tokens: Sequence[int]) -> bool:
        """Takes the next tokens, and says whether nothing can follow them."""
        self.state.consume_tokens([token for token in tokens if token not in self._added_ends])
        return self.state.is_stopped()

    def error(self) -> Error | None:
        """Why the answer cannot go on, if it cannot."""
        if not self.state.is_error():
            return None
        cause = _cause(self.state.get_error())
        return UsageError(f"the answer cannot be kept within its grammar: {cause}", "use a simpler one")

    def correct_ends(self, mask: np.ndarray) -> None:
        """Makes llguidance's mask, which knows only the model's end tokens, hold for this answer's."""
        for token in (*self._ignored_ends, *self._added_ends):
            mask[token // 8] &= 0xFF ^ (1 << token % 8)
        if self._added_ends and self.state.is_accepting():
            for token in self._added_ends:
                mask[token // 8] |= 1 << token % 8


def apply_grammars(scores: torch.Tensor, matchers: Mapping[int, Matcher]) -> None:
    """Sets to -inf the score of each token that its row's matcher forbids. The host waits for no device."""
    width = next(iter(matchers.values())).mask_bytes
    masks = np.full((len(scores), width), 0xFF, dtype=np.uint8)
    if len(matchers) > _FEW_ROWS:
        states = [(matcher.state, row) for row, matcher in matchers.items()]
        _threads(os.getpid()).unsafe_compute_mask_ptr(states, masks.ctypes.data, width, len(masks))
    else:
        for row, matcher in matchers.items():
            masks[row] = np.frombuffer(matcher.state.compute_bitmask(), np.uint8, width)
    for row, matcher in matchers.items():
        matcher.correct_ends(masks[row])
    if scores.is_cuda:
        bits = open_device(scores.device).upload(masks)[:, :, None] & _bit_values(scores.device)
    else:
        bits = torch.from_numpy(np.unpackbits(masks, axis=1, bitorder="little"))
    scores.masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


@cache
def _bit_values(device: torch.device) -> torch.Tensor:
    return open_device(device).upload(1 << np.arange(8, dtype=np.uint8))


@cache
def _threads(pid: int) -> "llguidance.LLExecutor":
    """A forked child has none of its parent's threads."""
    import llguidance

    return llguidance.LLExecutor(num_threads=min(host.cores(), 8))


def _cause(message: str) -> str:
    """llguidance's message without its options, its parser's state and Lark, which users have no part in."""
    cause = re.split(r"\n<|\n +\d+ \| |\. Enable '", message)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause).split())
    return cause if len(cause) <= 300 else f"{cause[:150]} ... {cause[-150:]}"
