"""The rules and filters, with transformers' own logits processors as the judge."""

import pytest
import torch
import transformers

from aotc.errors import Error
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.rules import Rules, apply_rules
from aotc.runtime.sampling.scores import check_scores, narrow

VOCAB, LENGTH = 9, 12
ENDS = {"eos_token_id": [7, 8]}
EACH = [
    {"repetition_penalty": 1.7},
    {"encoder_repetition_penalty": 1.3},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 3},
    {"encoder_no_repeat_ngram_size": 2},
    {"bad_words_ids": [[4], [7], [0, 5], [1, 2, 6], [2, 8]]},
    {"sequence_bias": [[[3], 1.5], [[1, 3], -0.5], [[1, 1, 2], 4.0]]},
    {"min_length": 6},
    {"min_new_tokens": 4},
    {"exponential_decay_length_penalty": [2, 1.4]},
    {"suppress_tokens": [5, 100]},
    {"begin_suppress_tokens": [1, 7]},
    {"forced_bos_token_id": 2},
    {"forced_eos_token_id": [7, 8]},
    {"remove_invalid_values": True},
]
ALL = {name: value for settings in EACH for name, value in settings.items()}


@pytest.fixture(scope="module")
def processors():
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)

    def make(settings, prefix=1, source=None):
        config = transformers.GenerationConfig(**ENDS, **settings, max_length=LENGTH)
        model._prepare_special_tokens(config, device="cpu")
        if config.min_new_tokens is not None:
            config.min_length = prefix + config.min_new_tokens
        return model._get_logits_processor(config, prefix, source, device="cpu")

    return make


@pytest.mark.parametrize("prefix", [1, 3])
@pytest.mark.parametrize("settings", [*EACH, ALL], ids=lambda s: "all" if s is ALL else next(iter(s)))
def test_scores_are_those_of_transformers_at_every_step(processors, settings, prefix):
    torch.manual_seed(0)
    tokens, source = torch.randint(3, (6, LENGTH)), torch.randint(4, (6, 5))
    # transformers 5.17 overlooks a word that starts at a row's first token. No word starts with 3.
    if processors({"bad_words_ids": [[1, 2]]})(torch.tensor([[1]]), torch.zeros(1, VOCAB)).isfinite().all():
        tokens[:, 0] = 3
    judge = processors(settings, prefix, source)
    params = GenerationConfig({**ENDS, **settings}).params({})
    rules = [Rules(params, prefix, LENGTH, own.tolist()) for own in source]
    for count in range(prefix, LENGTH):
        scores = torch.randn(6, VOCAB)
        scores[0, 6] = torch.nan if "remove_invalid_values" in settings else 0
        before = scores.clone()
        got = apply_rules(scores, rules, tokens[:, :count].tolist())
        torch.testing.assert_close(scores, before, equal_nan=True)
        # Where a rule overflows in transformers, the score is the largest finite one.
        torch.testing.assert_close(got, judge(tokens[:, :count], scores).clamp(max=torch.finfo().max))


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ({"repetition_penalty": 1e-300}, 1),
        ({"repetition_penalty": 1e300, "suppress_tokens": [4, 5, 6, 7, 8]}, 1),
        ({"encoder_repetition_penalty": 1e300}, 1),
        ({"encoder_repetition_penalty": 5e-324}, 4),
        ({"repetition_penalty": 1e-300, "encoder_repetition_penalty": 1e300, "logit_bias": {0: -9}}, 1),
        ({"sequence_bias": [[[2], 1e300]]}, 2),
        ({"logit_bias": {7: 1e300}, "exponential_decay_length_penalty": [0, 1e300]}, 7),
        ({"exponential_decay_length_penalty": [0, -1e300]}, 4),
    ],
    ids=str,
)
def test_settings_too_large_for_float32_leave_a_token_to_choose(options, best):
    scores, seen = torch.tensor([[1.0, 2, 0, -1, 3, -2, -2, 0, -2]]), [0, 1, 2, 3]
    rules = Rules(GenerationConfig(ENDS).params(options), 1, LENGTH, seen)
    changed = apply_rules(scores, [rules], [seen])
    check_scores(changed)
    assert changed.argmax() == best


def test_rows_of_other_lengths_and_settings_get_what_they_get_alone():
    torch.manual_seed(0)
    rules = [Rules(GenerationConfig({**ENDS, **settings}).params({}), 1, LENGTH, [1, 2]) for settings in EACH]
    rules.append(Rules(GenerationConfig().params({}), 1, LENGTH))
    rows = [torch.randint(3, (1 + row % (LENGTH - 1),)).tolist() for row in range(len(rules))]
    scores = torch.randn(len(rules), VOCAB).bfloat16()
    alone = [
        apply_rules(own[None], [rule], [row]) for own, rule, row in zip(scores, rules, rows, strict=True)
    ]
    assert torch.equal(apply_rules(scores, rules, rows), torch.cat(alone))


def test_each_row_pays_its_own_penalties_for_the_tokens_of_its_own_answer():
    torch.manual_seed(0)
    penalties = [(0.5, 0), (0, 0), (0, 0.25), (-1, 2), (1.5, -0.5), (1, 1)]
    rows = [torch.randint(VOCAB, (length,)) for length in (9, 7, LENGTH - 1, 5, 10, 3)]
    scores = torch.randn(len(rows), VOCAB)
    rules, expected = [], scores.clone()
    for (presence, frequency), tokens, own in zip(penalties, rows, expected, strict=True):
        options = {"presence_penalty": presence, "frequency_penalty": frequency}
        rules.append(Rules(GenerationConfig().params(options), 3, LENGTH))
        counts = tokens[3:].bincount(minlength=VOCAB)
        own -= presence * (counts > 0) + frequency * counts
    assert torch.equal(apply_rules(scores, rules, [row.tolist() for row in rows]), expected)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.6}, {"top_k": 5, "top_p": 0.9, "min_p": 0.2}]
)
def test_filters_keep_the_tokens_that_transformers_keeps(processors, filters, beams):
    settings = {"do_sample": True, "temperature": 0.7, "num_beams": beams, **filters}
    scores = torch.randn(20, VOCAB, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    got = narrow(scores, GenerationConfig(settings).params({}, beams=True), keep=1 if beams == 1 else 3)
    torch.testing.assert_close(got, processors(settings)(torch.zeros(20, 1, dtype=torch.long), scores))


@pytest.mark.parametrize(
    ("row", "says"),
    [([0, torch.nan], "hold NaN"), ([0, torch.inf], "hold inf"), ([-torch.inf] * 2, "ban them")],
)
def test_scores_that_leave_no_choice_are_refused(row, says):
    check_scores(torch.tensor([[0, -torch.inf]]))
    with pytest.raises(Error, match=says):
        check_scores(torch.tensor([[0, 1], row]))
