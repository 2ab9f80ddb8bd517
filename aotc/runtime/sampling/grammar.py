"""Keeps an answer within a JSON schema, a regular expression or a Lark grammar, with llguidance's masks."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
_MOST_THREADS = 8
_ANSWERS_IN_A_TURN = 8  # so a few answers compile a grammar only once
_MOST_LEXER_STATES = 250_000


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
        self._tokens = tokens
        self._uses: Callable[[str], tuple[Iterator[int], dict[int, Grammar]]]
        self._uses = lru_cache(_MOST_REMEMBERED)(lambda lark: (itertools.count(), {}))

    def grammar(self, lark: str, name: str) -> "Grammar":
        """A Lark grammar for one more answer. Errors call it `name`.

        Answers take turns among as many compiled copies as there are threads to make their masks.
        """
        answers, copies = self._uses(lark)
        turn = next(answers) // _ANSWERS_IN_A_TURN % _thread_count()
        grammar = copies.get(turn)
        if grammar is None or grammar.is_spent:
            grammar = copies[turn] = Grammar(lark, self._tokens)
        if grammar.start.is_error():
            cause = _cause(grammar.start.get_error())
            raise UsageError(f"{name} cannot be used: {cause}", "correct it, or make it simpler")
        return grammar

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for."""
        return self._tokens.decode_bytes([token])

    def decode(self, ids: Sequence[int], kept: Collection[int] = ()) -> str:
        """The very text that a grammar matched, in which no tokenizer has tidied or dropped a space."""
        return self._tokens.decode_str(
            [token for token in ids if token in kept or not self._tokens.is_special_token(token)]
        )


class Grammar:
    """A compiled grammar, which any number of answers may follow.

    They share its lexer, which serves one thread at a time and keeps every state that they reach. Once that
    is over a limit it fails them all, and the grammar `is_spent`.
    """

    def __init__(self, lark: str, tokens: "llguidance.LLTokenizer") -> None:
        self._lark, self._tokens = lark, tokens
        self.start, self.is_spent = self.compile(), False
        self.model_ends = frozenset(tokens.eos_tokens)
        self.mask_bytes = (tokens.vocab_size + 31) // 32 * 4

    def compile(self) -> "llguidance.LLMatcher":
        """The start of an answer, with a new lexer."""
        import llguidance

        # Each optional property of an object takes four items.
        limits = llguidance.LLParserLimits(
            max_items_in_row=25_000, max_lexer_states=_MOST_LEXER_STATES, verbose_errors=False
        )
        start = llguidance.LLMatcher(self._tokens, self._lark, log_level=0, limits=limits)
        # Some faults show only in a mask, and the first one is the slowest.
        start.compute_bitmask()
        return start


class Matcher:
    """How far one answer has come in a grammar. It may end in one of `ends` only where it is complete."""

    def __init__(self, grammar: Grammar, ends: Collection[int]) -> None:
        self.grammar, self.state = grammar, grammar.start.deep_copy()
        self._ignored_ends = grammar.model_ends.difference(ends)
        self._added_ends = {end for end in ends if 0 <= end < 8 * grammar.mask_bytes} - grammar.model_ends
        self._taken: list[int] = []
        self._shares_lexer = True

    def completes(self, tokens: Sequence[int]) -> bool:
        """Takes the next tokens, and says whether nothing can follow them."""
        tokens = [token for token in tokens if token not in self._added_ends]
        self._taken += tokens
        self.state.consume_tokens(tokens)
        self.recovers()
        return self.state.is_stopped()

    def recovers(self) -> bool:
        """Whether it had failed, perhaps through other answers, and has now moved to a lexer of its own."""
        if not self._shares_lexer or not self.state.is_error():
            return False
        self._shares_lexer, self.grammar.is_spent = False, True
        self.state = self.grammar.compile()
        self.state.consume_tokens(self._taken)
        return True

    def error(self) -> Error | None:
        """Why the answer cannot go on, if it cannot."""
        if not self.state.is_error():
            return None
        cause = _cause(self.state.get_error())
        return UsageError(f"the answer cannot be kept within its grammar: {cause}", "use a simpler one")

    def write_mask(self, mask: np.ndarray) -> None:
        """Sets the bit of each token that llguidance allows next, and clears the others."""
        mask[:] = np.frombuffer(self.state.compute_bitmask(), np.uint8, len(mask))

    def correct_ends(self, mask: np.ndarray) -> None:
        """Makes llguidance's mask, which knows only the model's end tokens, hold for this answer's."""
        for token in (*self._ignored_ends, *self._added_ends):
            mask[token // 8] &= 0xFF ^ (1 << token % 8)
        if self._added_ends and self.state.is_accepting():
            for token in self._added_ends:
                mask[token // 8] |= 1 << token % 8


def apply_grammars(scores: torch.Tensor, matchers: Mapping[int, Matcher]) -> None:
    """Sets to -inf the score of each token that its row's matcher forbids. The host waits for no device."""
    width = next(iter(matchers.values())).grammar.mask_bytes
    masks = np.full((len(scores), width), 0xFF, dtype=np.uint8)
    if are_many := len(matchers) > _FEW_ROWS:
        # Each thread takes a run of the list, and would wait for another that used the same lexer.
        rows = sorted(matchers, key=lambda row: id(matchers[row].grammar))
        states = [(matchers[row].state, row) for row in rows]
        _threads(os.getpid()).unsafe_compute_mask_ptr(states, masks.ctypes.data, width, len(masks))
    for row, matcher in matchers.items():
        if not are_many:
            matcher.write_mask(masks[row])
        if matcher.recovers():
            matcher.write_mask(masks[row])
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

    return llguidance.LLExecutor(num_threads=_thread_count())


@cache
def _thread_count() -> int:
    return min(host.cores(), _MOST_THREADS)


def _cause(message: str) -> str:
    """llguidance's message without its options, its parser's state and Lark, which users have no part in."""
    cause = re.split(r"\n<|\n +\d+ \| |\. Enable '", message)[0]
    cause = " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause).split())
    return cause if len(cause) <= 300 else f"{cause[:150]} ... {cause[-150:]}"
