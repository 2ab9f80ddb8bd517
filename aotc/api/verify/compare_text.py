"""Compares the token ids and the text that a bundle gives with those of transformers."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch

from aotc.errors import Error
from aotc.frontend.families.samples import TEXT, ModelPair, SamplePrompt
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.sampling.config import UNIMPLEMENTED

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

# Letter case, runs of spaces, accents, digits and other scripts are where tokenizers' settings show.
_TEXTS = (TEXT, " Don't  STOP , it's 12345 .\n\tdef f():", "Naïve café in 北京 🌊")
_NEW_TOKENS = 6


class _Decodes(Protocol):
    def decode(self, ids: list[int]) -> str: ...


class Answer(NamedTuple):
    """Generated tokens, the place of the one that is furthest below eager's choice, and how far that is."""

    tokens: list[int]
    worst: int
    shortfall: float


def check_tokenizer(pair: ModelPair) -> None:
    """Raises if the ids of some texts, or the text of those ids, differ at all from transformers'."""
    theirs = pair.tokenizer
    if theirs is None:
        return
    # A model that does not generate has no `encode` or `decode`.
    ours = pair.loaded if hasattr(pair.loaded, "decode") else Tokenizer(pair.files)
    for text in (*_TEXTS, f"a{theirs.eos_token or theirs.sep_token or ''} b"):
        ids = theirs(text)["input_ids"]
        _expect(f"the token ids of {text!r}", ours.encode(text), ids)
        _check_decoding(ours, theirs, ids, pair.eager)


def prompt_distance(pair: ModelPair, prompt: SamplePrompt) -> tuple[str, float]:
    """The token of the answer that is furthest from eager's, and how far. Raises if ids or text differ."""
    model, name = pair.loaded, f"{len(prompt.ids)} token ids"
    if prompt.text is not None:
        name = f"{prompt.text!r} in the chat template" if prompt.chat else repr(prompt.text)
        _expect(f"the token ids of {name}", model.encode(prompt.text, chat=prompt.chat), prompt.ids)
    answer = _greedy_answer(pair, prompt.ids)
    if prompt.text is not None:
        _check_decoding(model, pair.tokenizer, answer.tokens, pair.eager)
    return f"token {answer.worst + 1} of the answer to {name}", answer.shortfall


def _greedy_answer(pair: ModelPair, prompt: list[int]) -> Answer:
    """The model's greedy answer under its generation settings, as eager's `generate` scores it.

    Rounding may choose the other of two tokens that are nearly tied, so eager is made to follow the answer.
    Both go without the settings that aotc refuses, which say nothing about the bundle.
    """
    model, eager = pair.loaded, pair.eager
    tokens = model.generate(prompt, _NEW_TOKENS, temperature=0, **dict.fromkeys(UNIMPLEMENTED))
    settings = eager.generation_config
    vars(settings).update(dict.fromkeys(UNIMPLEMENTED))
    if settings.eos_token_id is None:
        # aotc's default, where transformers would go on past the end.
        settings.eos_token_id = getattr(eager.config.get_text_config(), "eos_token_id", None)
    shortfalls: list[float] = []

    def follow(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(shortfalls) >= len(tokens):
            shortfalls.append(torch.inf)
            return scores
        token, scale = tokens[len(shortfalls)], scores[scores.isfinite()].abs().max().clamp(min=1e-6)
        shortfalls.append(float((scores.max() - scores[0, token]) / scale))
        forced = torch.full_like(scores, -torch.inf)
        forced[0, token] = 0
        return forced

    ids = torch.tensor([prompt], device=eager.device)
    with warnings.catch_warnings(action="ignore"):
        eager.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            logits_processor=[follow],
        )
    if len(shortfalls) < len(tokens):
        shortfalls.append(torch.inf)  # The answer went on past an end token.
    return Answer(tokens, shortfalls.index(max(shortfalls)), max(shortfalls))


def _check_decoding(
    ours: _Decodes, theirs: "PreTrainedTokenizerBase", ids: list[int], eager: "PreTrainedModel"
) -> None:
    # A tokenizer may know tokens that its model does not, and a model refuses those.
    known = [token for token in ids if token < eager.config.get_text_config().vocab_size]
    _expect(
        f"the text of the ids {known}", ours.decode(known), theirs.decode(known, skip_special_tokens=True)
    )


def _expect(what: str, actual: Sequence[object], expected: Sequence[object]) -> None:
    if actual != expected:
        raise Error(
            f"aotc gives {actual!r} as {what}, and transformers gives {expected!r}",
            "pass token ids from transformers' tokenizer until this is mended",
        )
