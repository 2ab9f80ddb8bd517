"""Encoder-decoders, built from a config and compared with transformers."""

import json
import shutil

import pytest
import torch

import aotc
from tests.support.beams import eager_beams
from tests.support.bundles import aotc_command
from tests.support.encoders import (
    SEQ2SEQ,
    VOCAB,
    assert_same_outputs,
    eager_tokens,
    save_tiny,
    save_tokenizer,
    tiny_inputs,
)

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")


def check_against(model, eager):
    for batch, length in [(1, 1), (3, 9)]:
        inputs = tiny_inputs(eager, batch, length)
        assert model.generate(**inputs, max_new_tokens=8) == eager_tokens(eager, inputs, 8)
    assert model.generate(**inputs, max_new_tokens=8, num_beams=3) == eager_beams(
        eager, inputs, max_new_tokens=8, num_beams=3
    )
    # Long enough for the decoder's store of keys to grow.
    assert_same_outputs(model, eager, inputs | {"decoder_input_ids": torch.randint(3, VOCAB, (3, 36))})
    assert aotc.stats(model)["encoder_runs"] == 4


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """A compiled BART's folder, its cache and the eager model."""
    root = tmp_path_factory.mktemp("bart")
    eager = save_tiny(root / "model", "BartForConditionalGeneration")
    save_tokenizer(root / "model")
    aotc.build(root / "model", level=1, cache_dir=root / "cache")
    return root / "model", root / "cache", eager


@pytest.mark.parametrize("name", [name for name in SEQ2SEQ if not name.startswith("Bart")])
def test_tokens_and_logits_equal_transformers(name, tmp_path):
    eager = save_tiny(tmp_path / "model", name)
    aotc.build(tmp_path / "model", level=0)
    check_against(aotc.load(tmp_path / "model"), eager)


@pytest.mark.compiled
def test_compiled_tokens_and_logits_equal_transformers(bart):
    check_against(aotc.load(bart[0], cache_dir=bart[1]), bart[2])


@pytest.mark.compiled
def test_the_decoder_does_not_work_out_cross_attention_keys(bart):
    (key,) = [bundle.name for bundle in (bart[1] / "bundles").iterdir()]
    plans = {
        name: (bart[1] / f"bundles/{key}/rank_0/{name}.json").read_text() for name in ("encoder", "decoder")
    }
    assert [name for name, plan in plans.items() if "encoder_attn.k_proj" in plan] == ["encoder"]


@pytest.mark.compiled
@pytest.mark.parametrize(
    "make_settings",
    [
        lambda first: {"forced_bos_token_id": 7, "forced_eos_token_id": 2},
        lambda first: {"suppress_tokens": [first]},
        lambda first: {"begin_suppress_tokens": [first]},
        lambda first: {"eos_token_id": first, "min_length": 4},
        lambda first: {"no_repeat_ngram_size": 2, "bad_words_ids": [[first]]},
        lambda first: {"repetition_penalty": 5.0},
    ],
)
def test_the_generation_config_is_followed(bart, tmp_path, make_settings):
    _, cache, eager = bart
    inputs = tiny_inputs(eager, 3)
    plain = eager_tokens(eager, inputs, 10)
    settings = make_settings(plain[0][0])
    path = shutil.copytree(bart[0], tmp_path / "model") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    tokens = aotc.load(path.parent, cache_dir=cache).generate(**inputs, max_new_tokens=10)
    assert tokens == eager_tokens(eager, inputs, 10, **settings) != plain


@pytest.mark.compiled
def test_prompts_may_be_text_or_ids_of_different_lengths(bart):
    folder, cache, eager = bart
    model, prompts = aotc.load(folder, cache_dir=cache), [[1, 5, 9, 2], [1, 7, 8, 9, 10, 2]]
    expected = [eager_tokens(eager, {"input_ids": torch.tensor([ids])}, 6)[0] for ids in prompts]
    assert model.generate(prompts, 6) == expected
    assert list(model.stream(prompts[1], 6)) == expected[1]
    text = " ".join(f"w{token}" for token in expected[0] if token > 2)
    assert model.generate("w5 w9", 6) == text
    flags = ("--cache-dir", cache, "--prompt", "w5 w9", "--max-new-tokens", "6", "--json")
    assert json.loads(aotc_command("run", "--model", folder, *flags).stdout) == {
        "text": text,
        "token_ids": expected[0],
    }
    sampled = [model.generate(prompts[0], 6, temperature=5, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.compiled
def test_limits_and_bad_input_are_named(bart):
    model = aotc.load(bart[0], cache_dir=bart[1])
    for prompt, cause in [
        ([VOCAB], f"holds {VOCAB}"),
        ([5] * 41, "limit of 40"),
        ([], "empty"),
        ("", "empty"),
    ]:
        with pytest.raises(aotc.InputMismatch, match=cause):
            model.generate(prompt)
    with pytest.raises(aotc.InputMismatch, match="up to 40 tokens"):
        model([[5]], decoder_input_ids=[[5] * 41])
    with pytest.raises(aotc.Error, match="no option 'beams'"):
        model.generate([5], beams=4)
    with pytest.warns(UserWarning, match="40 is the context length"):
        assert len(model.generate([5], 100, ignore_eos=True)) == 39


def test_a_stream_that_is_read_under_autocast_is_refused(tmp_path):
    save_tiny(tmp_path / "model", "BartForConditionalGeneration")
    aotc.build(tmp_path / "model", level=0)
    stream = aotc.load(tmp_path / "model").stream([5, 6, 7])
    with torch.autocast("cpu"), pytest.raises(aotc.InputMismatch, match="autocast"):
        next(stream)
