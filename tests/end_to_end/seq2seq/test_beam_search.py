"""Beam search of encoder-decoders, token for token with transformers."""

import asyncio
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import aotc
from aotc.runtime.engine.engine import Engine
from aotc.runtime.tasks.seq2seq.batcher import LockstepBatcher
from aotc.runtime.tasks.seq2seq.steps import Decoding
from tests.support.beams import eager_beams
from tests.support.encoders import SETTINGS, save_tiny, save_tokenizer, tiny_inputs
from tests.support.options import assert_scored

# Each setting's values, of which the random test draws one or none. The end tokens are drawn apart.
CHOICES = {
    "length_penalty": [-1.0, 0.0, 0.6, 2.0],
    "early_stopping": [True, False, "never"],
    "min_length": [3, 6],
    "min_new_tokens": [4],
    "forced_bos_token_id": [7],
    "renormalize_logits": [True],
    "no_repeat_ngram_size": [1, 2],
    "encoder_no_repeat_ngram_size": [1],
    "repetition_penalty": [0.8, 1.5],
    "exponential_decay_length_penalty": [(3, 1.2)],
}


# With tied embeddings, a random model does little but repeat its last token.
VARIED = {"noise": 0.02, "init_std": 0.15, "tie_word_embeddings": False, "forced_eos_token_id": None}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """A BART's folder, its cache, the loaded model and the eager one."""
    root = tmp_path_factory.mktemp("beams")
    eager = save_tiny(root / "model", "BartForConditionalGeneration", **VARIED)
    save_tokenizer(root / "model")
    aotc.build(root / "model", level=0, cache_dir=root / "cache")
    return root / "model", root / "cache", aotc.load(root / "model", cache_dir=root / "cache"), eager


def likely_tokens(eager, inputs):
    return sorted(
        {token for row in eager_beams(eager, inputs, num_beams=3, max_new_tokens=8) for token in row}
    )


def test_random_settings_give_transformers_tokens(bart):
    *_, model, eager = bart
    draw, inputs = random.Random(0), tiny_inputs(eager, 4)
    likely, lengths = likely_tokens(eager, inputs), set()
    for _ in range(40):
        options = {name: draw.choice(values) for name, values in CHOICES.items() if draw.random() < 0.35}
        ends = draw.sample(likely, draw.randint(1, 3))
        options |= {"num_beams": draw.randint(2, 5), "eos_token_id": ends}
        options |= draw.choice([{"max_new_tokens": 12}, {"max_length": 9, "forced_eos_token_id": ends[0]}])
        expected = eager_beams(eager, inputs, **options)
        assert model.generate(**inputs, **options) == expected, options
        lengths.update(map(len, expected))
    assert len(lengths) > 8


def test_each_way_of_stopping_gives_its_own_answer(bart):
    *_, model, eager = bart
    inputs = tiny_inputs(eager, 4)
    options = {"num_beams": 3, "max_new_tokens": 20, "length_penalty": 2.0}
    options["eos_token_id"] = likely_tokens(eager, inputs)[::2]
    answers = []
    for way in (True, False, "never"):
        answers.append(eager_beams(eager, inputs, early_stopping=way, **options))
        assert model.generate(**inputs, early_stopping=way, **options) == answers[-1]
    assert answers[0] != answers[1] != answers[2]


@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 1.5, "top_k": 0},
        {"temperature": 0.7, "top_k": 12, "renormalize_logits": True},
        {"top_p": 0.9, "top_k": 0},
        {"min_p": 0.05, "top_k": 0},
    ],
)
def test_sampled_beams_draw_what_transformers_draws_from_that_seed(bart, filters):
    *_, model, eager = bart
    inputs, options = tiny_inputs(eager, 3), {"num_beams": 3, "max_new_tokens": 8, **filters}
    answers = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        answers.append(eager_beams(eager, inputs, do_sample=True, **options))
        assert model.generate(**inputs, seed=seed, **options) == answers[-1]
    assert answers[0] != answers[1]


def test_the_generation_config_asks_for_beams_and_options_override_it(bart, tmp_path):
    folder, cache, _, eager = bart
    settings = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
    settings |= {"min_length": 5, "max_length": 12, "forced_bos_token_id": 1, "forced_eos_token_id": 2}
    path = shutil.copytree(folder, tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    model, prompts = aotc.load(path.parent, cache_dir=cache), [[1, 5, 9, 2], [1, 7, 8, 9, 10, 11, 2]]
    each = [{"input_ids": torch.tensor([ids])} for ids in prompts]
    expected = [eager_beams(eager, inputs, **settings)[0] for inputs in each]
    assert model.generate(prompts) == expected
    assert list(model.stream(prompts[0])) == expected[0]
    assert "".join(model.stream("w5 w9")) == model.generate("w5 w9") == model.decode(expected[0])
    greedy = [eager.generate(**inputs, **settings | {"num_beams": 1})[0, 1:].tolist() for inputs in each]
    assert (
        model.generate(prompts, temperature=0) == model.generate(prompts, num_beams=1) == greedy != expected
    )


def test_beams_follow_their_own_input_where_the_encoder_folds_batch_and_heads(tmp_path):
    settings = SETTINGS["bart"] | VARIED | {"encoder_layers": 1, "decoder_layers": 1, "num_hidden_layers": 1}
    eager = save_tiny(tmp_path / "model", "MvpForConditionalGeneration", **settings)
    aotc.build(tmp_path / "model", level=0)
    inputs, options = tiny_inputs(eager, 3), {"num_beams": 3, "max_new_tokens": 35}
    expected = eager_beams(eager, inputs, **options)
    assert aotc.load(tmp_path / "model").generate(**inputs, **options) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 0}, "num_beams must be"),
        ({"num_beams": 2, "early_stopping": "always"}, "early_stopping must be"),
        ({"num_beams": 2, "num_return_sequences": 2}, "num_return_sequences"),
        ({"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups"),
        ({"num_beams": 2, "suppress_tokens": list(range(101))}, "no token can come next"),
        ({"language": "de"}, "no option 'language'"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(bart, options, cause):
    with pytest.raises(aotc.Error, match=cause):
        bart[2].generate([5, 6], **options)


def test_beams_that_reach_the_context_length_say_so(bart):
    with pytest.warns(UserWarning, match="40 is the context length"):
        assert len(bart[2].generate([5], 100, num_beams=2, ignore_eos=True)) == 39


def test_no_token_is_chosen_from_nan(bart):
    folder, cache, *_ = bart
    weights = load_file(folder / "model.safetensors")
    weights["final_logits_bias"][0, 9] = torch.nan
    model = aotc.load(folder, cache_dir=cache, weights=weights)
    for temperature in (0, 1):
        for beams in (1, 3):
            with pytest.raises(aotc.Error, match="logits hold NaN"):
                model.generate([5, 6], temperature=temperature, num_beams=beams)


def test_closing_a_model_ends_its_open_stream(bart):
    with aotc.load(bart[0], cache_dir=bart[1]) as model:
        stream = model.stream([5, 6], ignore_eos=True)
        next(stream)
    for call in (lambda: next(stream), lambda: model.generate([5, 6])):
        with pytest.raises(aotc.Error, match="closed"):
            call()


def test_one_engine_serves_several_calls_and_goes_on_after_a_step_that_failed(bart, monkeypatch):
    *_, model, eager = bart
    inputs = tiny_inputs(eager, 2)
    calls = [{"num_beams": 3}, {"num_beams": 1}, {"num_beams": 1, "temperature": 2.0, "seed": 4}]
    calls = [{**options, "max_new_tokens": 6} for options in calls]
    expected = [answer for options in calls for answer in model.generate(**inputs, **options)]
    engine = Engine(LockstepBatcher(None))
    tokens = {engine.add(each): [] for options in calls for each in model._requests(inputs, options)}
    updates = [update for _ in range(7) for update in engine.step()]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Decoding, "append", lambda *args: 1 / 0)
        engine.step()
    for update in updates + [update for _ in range(18) for update in engine.step()]:
        tokens[update.id] += update.tokens
    assert list(tokens.values()) == expected


def test_a_search_without_beams_takes_the_options_of_a_request(bart):
    *_, model, eager = bart
    options = {"num_beams": 1, "max_new_tokens": 8, "ignore_eos": True, "frequency_penalty": 9.0}
    answer, _ = model.generate(["w5 w9 w7", "w4 w4 w4 w4 w8"], details=True, logprobs=2, **options)
    decoded = torch.tensor([[eager.generation_config.decoder_start_token_id, *answer.token_ids[:-1]]])
    logits = eager(torch.tensor([[1, 5, 9, 7, 2]]), decoder_input_ids=decoded).logits[0].detach()
    assert_scored(answer.logprobs, answer.token_ids, logits.log_softmax(-1), 2)
    assert (answer.prompt_tokens, answer.finish_reason, len(set(answer.token_ids))) == (5, "length", 8)
    stop = " ".join(answer.text.split()[2:4])

    async def read():
        return "".join([part async for part in model.astream("w5 w9 w7", stop=stop, **options)])

    assert asyncio.run(read()) == answer.text[: answer.text.index(stop)]
    for refused, message in [
        ({"num_beams": 2, "stop": "w"}, "stop cannot be used in a search with beams"),
        ({"prompt_logprobs": 0, "details": True}, "no probabilities"),
        ({"regex": "w5", "num_beams": 1}, "needs the bytes of each token"),
    ]:
        with pytest.raises(aotc.UsageError, match=message):
            model.generate("w5", **refused)
