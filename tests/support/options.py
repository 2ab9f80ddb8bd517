"""A tiny decoder that reads text, and what transformers makes of each option of a request."""

import json

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tests.support.decoders import save_tiny

WIDTH = 320  # more than the tokenizer has, as in most published models
END = 2
SCHEMA = {
    "type": "object",
    "properties": {"river": {"enum": ["Nile", "河"]}, "long": {"type": "boolean"}},
    "required": ["river", "long"],
    "additionalProperties": False,
}


def save_talker(folder, **changes):
    """Saves a model with a byte-level tokenizer, and returns both."""
    eager = save_tiny(folder, "llama", vocab_size=WIDTH, **changes)
    return eager, save_byte_tokenizer(folder)


def save_byte_tokenizer(folder):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    inner.train_from_iterator(['the river is long and wide: {"river": "Nile", "long": true} 河流'], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


@torch.no_grad()
def logprobs_of(eager, ids):
    """The log-probabilities of what may follow each of `ids`."""
    return eager(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def assert_scored(entries, tokens, expected, count, tolerance=2e-4):
    assert [entry.token_id for entry in entries] == list(tokens)
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=tolerance)
        assert list(entry.top.values()) == pytest.approx(row.topk(count).values.tolist(), abs=tolerance)
        assert list(entry.top.values()) == pytest.approx(row[list(entry.top)].tolist(), abs=tolerance)


def assert_all_scored(answer, eager, ids, count, **tolerance):
    """For an answer with `logprobs` and `prompt_logprobs` of `count`."""
    sequence = [*ids, *answer.token_ids]
    first, *entries = [*answer.prompt_logprobs, *answer.logprobs]
    assert first is None
    assert_scored(entries, sequence[1:], logprobs_of(eager, sequence)[:-1], count, **tolerance)


def assert_fits_schema(text):
    answer = json.loads(text)
    assert answer.keys() == {"river", "long"}
    assert answer["river"] in ("Nile", "河") and isinstance(answer["long"], bool)
