import re

import pytest
import tokenizers
import torch
from tokenizers import decoders, normalizers

from aotc.runtime.sampling.grammar import Matcher, apply_grammars, read_vocabulary

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", ".", "▁a", "▁."]


@pytest.fixture(scope="module")
def backend():
    """A tokenizer like Llama 2's, which puts a space before a text and drops it again."""
    ids = {piece: id for id, piece in enumerate(PIECES)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a"), ("▁", ".")], byte_fallback=True))
    made.add_special_tokens(PIECES[:3])
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    made.decoder = decoders.Sequence(steps)
    return made


@pytest.mark.parametrize("pattern", [r" a \. [0-9]{2}[河🌊]", r"a[!-~]{3}"])
@pytest.mark.parametrize("ends", [(2,), ()])
@pytest.mark.parametrize("width", [len(PIECES), len(PIECES) + 40])
def test_random_scores_give_a_match_with_its_very_spaces(pattern, ends, width, backend):
    vocabulary = read_vocabulary(backend, width, ends)
    grammar = vocabulary.grammar(f"start: /{pattern}/", "regex")
    matchers = {row: Matcher(grammar, ends) for row in range(1, 7)}
    answers, generator = {row: [] for row in matchers}, torch.Generator().manual_seed(0)
    while matchers:
        scores = torch.randn(7, width, generator=generator)
        apply_grammars(scores, matchers)
        assert scores[0].isfinite().all()
        for row, matcher in list(matchers.items()):
            answers[row].append(int(scores[row].argmax()))
            if matcher.completes(answers[row][-1:]):
                del matchers[row]
    assert all(re.fullmatch(pattern, vocabulary.decode(answer)) for answer in answers.values())


def test_a_token_outside_the_grammar_is_an_error_and_no_end(backend):
    matcher = Matcher(read_vocabulary(backend, len(PIECES), [2]).grammar("start: /a+/", "regex"), [2])
    assert matcher.completes([PIECES.index(".")])
    assert "cannot be kept within its grammar" in matcher.error().message
