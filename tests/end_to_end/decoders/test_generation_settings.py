"""Decoders and vision-language models follow their generation config, with transformers as the judge."""

import json
import shutil

import pytest
import torch
import transformers

import aotc
from aotc.runtime.device import Cpu
from tests.support import vision_language
from tests.support.decoders import PROMPTS, greedy, save_tiny
from tests.support.options import assert_scored

NEW = 14


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("settings")
    eager = save_tiny(root / "model", "llama", num_hidden_layers=1)
    aotc.build(root / "model", cache_dir=root / "cache", level=0, target="cpu")
    return root, eager


@pytest.fixture
def load(built, tmp_path):
    """Loads the model with these settings, in aotc and in transformers."""

    def load(settings, file="generation_config.json"):
        folder = shutil.copytree(built[0] / "model", tmp_path / "model")
        (folder / "generation_config.json").unlink()
        before = json.loads((folder / file).read_text()) if file == "config.json" else {"eos_token_id": 2}
        (folder / file).write_text(json.dumps(before | settings))
        ours = aotc.load(built[0] / "model", cache_dir=built[0] / "cache", weights=folder)
        return ours, transformers.AutoModelForCausalLM.from_pretrained(folder)

    return load


def answers(eager, **options):
    masked = [(torch.tensor([ids]), torch.ones(1, len(ids), dtype=torch.long)) for ids in PROMPTS]
    return [
        eager.generate(ids, attention_mask=mask, **options)[0, ids.shape[1] :].tolist()
        for ids, mask in masked
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda plain: {"repetition_penalty": 3.0},
        lambda plain: {"no_repeat_ngram_size": 1, "encoder_repetition_penalty": 1.5},
        lambda plain: {"bad_words_ids": [[plain[1]], [PROMPTS[0][-1], plain[0]]]},
        lambda plain: {"sequence_bias": [[[plain[0], 17], 50.0]], "suppress_tokens": [plain[2]]},
        lambda plain: {"eos_token_id": plain[:2], "min_new_tokens": 5},
        lambda plain: {"eos_token_id": plain[0], "min_length": 13},
        lambda plain: {
            "forced_bos_token_id": 9,
            "forced_eos_token_id": 2,
            "begin_suppress_tokens": plain[:1],
        },
        lambda plain: {"exponential_decay_length_penalty": [2, 3.0]},
        lambda plain: {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0},
        lambda plain: {"do_sample": True, "temperature": 5.0, "min_p": 1.0, "no_repeat_ngram_size": 1},
    ],
)
def test_a_batch_fed_in_chunks_gets_the_tokens_of_transformers(built, load, make, monkeypatch):
    monkeypatch.setattr(Cpu, "step_tokens", 5)
    plain = answers(built[1], max_new_tokens=NEW)
    ours, theirs = load(make(plain[0]))
    expected = answers(theirs, max_new_tokens=NEW)
    assert ours.generate(PROMPTS, NEW) == expected != plain
    assert list(ours.stream(PROMPTS[0], NEW)) == expected[0]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_length_and_rules_come_from_either_file(load, file):
    ours, theirs = load({"max_length": 16, "repetition_penalty": 3.0}, file)
    assert ours.generate(PROMPTS) == answers(theirs)
    options = {"max_new_tokens": 20, "repetition_penalty": 1.2, "min_new_tokens": 20}
    assert ours.generate(PROMPTS, **options) == answers(theirs, **options)


def test_a_model_that_samples_does_so_until_the_temperature_is_0(built, load):
    ours, _ = load({"do_sample": True, "temperature": 5.0})
    plain = greedy(built[1], PROMPTS[0], NEW)
    sampled = ours.generate(PROMPTS[0], NEW, seed=1, ignore_eos=True)
    assert sampled == ours.generate(PROMPTS[0], NEW, seed=1, ignore_eos=True, temperature=5.0) != plain
    assert ours.generate(PROMPTS[0], NEW, temperature=0, ignore_eos=True) == plain


def test_a_setting_that_is_refused_stops_neither_a_load_nor_a_warmup(built, load):
    ours, _ = load({"num_beams": 3})
    ours.warmup()
    with pytest.raises(aotc.UsageError, match="sets num_beams to 3"):
        ours.stream(PROMPTS[0])
    assert ours.generate(PROMPTS, NEW, num_beams=1) == answers(built[1], max_new_tokens=NEW)


def test_banning_every_token_is_an_error_and_the_next_call_works(built, load):
    ours, _ = load({"suppress_tokens": list(range(3, 101)), "no_repeat_ngram_size": 1, "min_new_tokens": 9})
    stream = ours.stream([7])
    assert {next(stream), next(stream)} == {0, 1}
    with pytest.raises(aotc.Error, match="ban them all"):
        next(stream)
    off = {"suppress_tokens": None, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
    assert ours.generate(PROMPTS, NEW, **off) == answers(built[1], max_new_tokens=NEW)


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"repetition_penalty": 1.000001}])
def test_nan_in_one_prompt_is_an_error_that_spares_the_next(built, options):
    root, eager = built
    weights = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    expected = greedy(eager, PROMPTS[2], 5)
    assert 98 not in expected
    weights["model.embed_tokens.weight"][98] = torch.nan
    ours = aotc.load(root / "model", cache_dir=root / "cache", weights=weights)
    with pytest.raises(aotc.Error, match="logits hold NaN"):
        ours.generate([98] * 20, 5, **options)
    assert ours.generate(PROMPTS[2], 5, ignore_eos=True, **options) == expected


def test_an_infinite_logit_is_an_error(built):
    root, eager = built
    weights = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    weights["lm_head.weight"][4:6, 0] = torch.tensor([torch.inf, -torch.inf])
    with pytest.raises(aotc.Error, match="logits hold inf"):
        aotc.load(root / "model", cache_dir=root / "cache", weights=weights).generate([5], temperature=1)


def test_a_vision_language_model_follows_its_file(tmp_path):
    eager = vision_language.save_tiny(tmp_path, "idefics3", num_hidden_layers=1)
    inputs = vision_language.batch("idefics3", [[(2, 2)]])
    plain = eager.generate(**inputs, max_new_tokens=NEW)
    eager.generation_config.update(repetition_penalty=3.0, suppress_tokens=[int(plain[0, -NEW])])
    eager.generation_config.save_pretrained(tmp_path)
    aotc.build(tmp_path, level=0, target="cpu")
    expected = eager.generate(**inputs, max_new_tokens=NEW)[:, inputs["input_ids"].shape[1] :]
    model = aotc.load(tmp_path)
    assert model.generate(**inputs, max_new_tokens=NEW) == expected.tolist()
    (scored,) = model.generate(**inputs, max_new_tokens=0, prompt_logprobs=2, details=True)
    logprobs = eager(**inputs).logits[0, :-1].detach().log_softmax(-1)
    assert_scored(scored.prompt_logprobs[1:], inputs["input_ids"][0, 1:].tolist(), logprobs, 2)
