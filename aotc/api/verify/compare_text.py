"""Compares the token ids and the text that a bundle gives with those of transformers."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from aotc.api.verify.compare_pieces import distance
from aotc.errors import Error
from aotc.hf.auto_tokenizer import make_tokenizer
from aotc.hf.files import ModelFiles
from aotc.runtime.io.text import Tokenizer
from aotc.runtime.sampling.config import UNIMPLEMENTED
from aotc.runtime.vision.files import processor_template

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PROMPT = "Name three rivers."
# Letter case, runs of spaces, accents, digits and other scripts are where tokenizers' settings show.
_TEXTS = (_PROMPT, " Don't  STOP , it's 12345 .\n\tdef f():", "Naïve café in 北京 🌊")
_NEW_TOKENS = 6


class Answer(NamedTuple):
    """Generated tokens, the place of the one that is furthest below eager's choice, and how far that is."""

    tokens: list[int]
    worst: int
    shortfall: float


def text_distances(model: Any, eager: "PreTrainedModel", files: ModelFiles) -> Iterator[tuple[str, float]]:
    """How far the model's answers to text are from eager's. Raises if ids or decoded text differ at all."""
    theirs, task = make_tokenizer(files), model.manifest.task
    # An encoder has no `encode` or `decode` of its own.
    ours = Tokenizer(files) if task in ("embed", "classify") else model
    for text in (*_TEXTS, f"a{theirs.eos_token or theirs.sep_token or ''} b"):
        ids = theirs(text)["input_ids"]
        _expect(f"the token ids of {text!r}", ours.encode(text), ids)
        _check_decoding(ours, theirs, ids, eager)
    if eager.main_input_name != "input_ids" or task == "embed":
        return
    if task == "classify":
        yield from _classified(model, eager, theirs)
        return
    prompts = {repr(_PROMPT): theirs(_PROMPT)["input_ids"]}
    if chat := _chat_ids(theirs, files, task):
        _expect(f"the token ids of {_PROMPT!r} in the chat template", model.encode(_PROMPT, chat=True), chat)
        prompts[f"{_PROMPT!r} in the chat template"] = chat
    for name, prompt in prompts.items():
        answer = greedy_answer(model, eager, prompt)
        yield f"token {answer.worst + 1} of the answer to {name}", answer.shortfall
        _check_decoding(ours, theirs, answer.tokens, eager)


def greedy_answer(model: Any, eager: Any, prompt: list[int]) -> Answer:
    """The model's greedy answer under its own generation settings, as eager's `generate` scores it.

    Rounding may choose the other of two tokens that are nearly tied, so eager is made to follow the answer.
    Both go without the settings that aotc refuses, which say nothing about the bundle.
    """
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


def _chat_ids(tokenizer: "PreTrainedTokenizerBase", files: ModelFiles, task: str) -> list[int] | None:
    has_parts = task == "vision-language"
    template = processor_template(files) if has_parts else None
    if not (template or tokenizer.chat_template):
        return None
    messages: Any = [
        {"role": "user", "content": [{"type": "text", "text": _PROMPT}] if has_parts else _PROMPT}
    ]
    chat: Any = tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=True
    )
    return chat["input_ids"]


def _classified(
    model: Any, eager: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
) -> Iterator[tuple[str, float]]:
    """A head for each token, or for spans, takes no text."""
    if type(eager).__name__.endswith("ForSequenceClassification"):
        for texts in ((_PROMPT,), (_PROMPT, "The Nile.")):
            expected = eager(**tokenizer(*texts, return_tensors="pt").to(eager.device)).logits[0]
            given = texts if len(texts) > 1 else texts[0]
            yield f"the result of classify({given!r})", distance(model.classify(given), expected)


def _check_decoding(ours: Any, theirs: "PreTrainedTokenizerBase", ids: list[int], eager: Any) -> None:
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
