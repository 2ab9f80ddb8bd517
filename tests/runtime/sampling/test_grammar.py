import re

import pytest
import tokenizers
import torch
from tokenizers import decoders, normalizers

from aotc.runtime.sampling import grammar as grammars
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


def draw_letters(vocabulary, pattern, count, length, generator):
    """`count` answers made together, each as its text or its error. None ends sooner than it must."""
    matchers = {row: Matcher(vocabulary.grammar(f"start: /{pattern}/", "regex"), [2]) for row in range(count)}
    answers, errors = [[] for _ in range(count)], {}
    for _ in range(length):
        scores = torch.randn(count, len(PIECES), generator=generator)
        scores[:, 2] = -99
        apply_grammars(scores, matchers)
        for row, matcher in list(matchers.items()):
            answers[row].append(int(scores[row].argmax()))
            if matcher.completes(answers[row][-1:]):
                errors[row] = matchers.pop(row).error()
        if not matchers:
            break
    return [errors.get(row) or vocabulary.decode(answer) for row, answer in enumerate(answers)]


# A lexer has a state for each run of 16 letters that it meets.
FORGETS_NOTHING = "[bc]*b[bc]{15}"


@pytest.mark.parametrize("together", [1, 3, 20])
def test_the_states_that_other_answers_reach_fail_no_answer(together, backend, monkeypatch):
    def answers():
        vocabulary, generator = read_vocabulary(backend, len(PIECES), [2]), torch.Generator().manual_seed(0)
        return [draw_letters(vocabulary, FORGETS_NOTHING, together, 40, generator) for _ in range(12)]

    expected = answers()
    assert all(re.fullmatch("[bc]{40}", answer) for group in expected for answer in group)
    monkeypatch.setattr(grammars, "_MOST_LEXER_STATES", 200)
    assert answers() == expected


def test_an_answer_that_needs_too_many_states_fails_and_the_next_is_served(backend, monkeypatch):
    monkeypatch.setattr(grammars, "_MOST_LEXER_STATES", 200)
    vocabulary, generator = read_vocabulary(backend, len(PIECES), [2]), torch.Generator().manual_seed(0)
    (error,) = draw_letters(vocabulary, FORGETS_NOTHING, 1, 1000, generator)
    assert "too many states" in error.message
    assert not vocabulary.grammar(f"start: /{FORGETS_NOTHING}/", "regex").is_spent
    assert re.fullmatch("[bc]{40}", *draw_letters(vocabulary, FORGETS_NOTHING, 1, 40, generator))


def test_many_answers_are_spread_over_a_lexer_for_each_thread(backend, monkeypatch):
    monkeypatch.setattr(grammars, "_thread_count", lambda: 3)
    vocabulary = read_vocabulary(backend, len(PIECES), [2])
    given = [vocabulary.grammar("start: /a+/", "regex") for _ in range(96)]
    assert len(set(given[:8])) == 1
    assert [given.count(each) for each in set(given)] == [32] * 3
