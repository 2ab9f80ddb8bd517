"""How a model's files and a call's options become one set of settings."""

import json

import pytest
import transformers

from aotc.errors import UsageError
from aotc.hf.files import open_model
from aotc.runtime.sampling.config import GenerationConfig
from aotc.runtime.sampling.params import KINDS, SamplingParams

SAMPLES = {"do_sample": True, "temperature": 0.7, "top_k": 20}
DORMANT = {"temperature": 0.7, "top_k": 20}


def read(folder, config, generation=None):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return GenerationConfig.read(open_model(folder))


@pytest.mark.parametrize(
    ("stated", "options", "expected"),
    [
        ({}, {}, {}),
        ({"do_sample": True}, {}, {"temperature": 1}),
        (SAMPLES, {"temperature": None, "top_k": None}, DORMANT),
        (SAMPLES, {"temperature": 0}, {}),
        (SAMPLES, {"do_sample": False}, {}),
        (SAMPLES, {"top_k": 0, "min_p": 0.1}, {"temperature": 0.7, "min_p": 0.1}),
        (DORMANT, {}, {}),
        ({"num_beams": 4}, {"temperature": 0}, {}),
        ({"do_sample": False, "top_k": -1, "temperature": "hot", "typical_p": 0.5}, {}, {}),
        (DORMANT, {"temperature": 2}, {"temperature": 2, "top_k": 20}),
        (DORMANT, {"do_sample": True}, DORMANT),
        ({"do_sample": False}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({"do_sample": False, "temperature": 0}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
        ({}, {"do_sample": False, "temperature": 0.5}, {}),
        ({"repetition_penalty": 2}, {"temperature": 0}, {"repetition_penalty": 2}),
        ({"repetition_penalty": "high"}, {"repetition_penalty": 1}, {}),
        (
            {"suppress_tokens": [3], "forced_bos_token_id": 0},
            {"suppress_tokens": None},
            {"forced_bos_token_id": (0,)},
        ),
        ({"eos_token_id": 2, "forced_eos_token_id": 2}, {"ignore_eos": True}, {}),
        ({"max_new_tokens": 9}, {"max_length": 5}, {"max_length": 5}),
        ({"seed": 1, "ignore_eos": True, "eos_token_id": [1, 2]}, {}, {"eos_token_id": (1, 2)}),
        ({"chat_format": "chatml", "cache_implementation": "hybrid", "prompt_lookup_num_tokens": 3}, {}, {}),
    ],
)
def test_options_override_the_file_and_the_file_the_defaults(stated, options, expected):
    assert GenerationConfig(stated).params(options) == SamplingParams(**expected)


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"num_beams": 4}, "num_beams"),
        ({"do_sample": True, "typical_p": 0.9}, "typical_p"),
        ({"do_sample": True, "eta_cutoff": 0.1}, "eta_cutoff"),
        ({"do_sample": True, "num_return_sequences": 2}, "num_return_sequences"),
        ({"penalty_alpha": 0.6}, "penalty_alpha"),
        ({"stop_strings": ["\n"]}, "stop_strings"),
        ({"max_time": 1.5}, "max_time"),
        ({"cache_implementation": "quantized"}, "cache_implementation"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_until_the_hint_is_followed(tmp_path, stated, name):
    config = read(tmp_path, {}, stated)
    with pytest.raises(UsageError, match=f"generation_config.json of .* sets {name} to") as caught:
        config.params({})
    off = 1 if name == "num_beams" else None
    assert f"pass {name}={off}," in caught.value.hint
    assert config.params({name: off}) == SamplingParams(temperature=float("do_sample" in stated))


def test_every_setting_of_transformers_is_an_option_or_is_known_to_change_no_token():
    harmless = """
        use_cache cache_config max_cache_len compile_config disable_compile continuous_batching_config
        low_memory prefill_chunk_size output_attentions output_hidden_states output_scores output_logits
        pad_token_id return_dict_in_generate bos_token_id decoder_start_token_id diversity_penalty
        transformers_version use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type
    """
    theirs = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    assert GenerationConfig().params(dict.fromkeys(theirs - set(harmless.split()))) == SamplingParams()


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"repetition_penalty": 1.3, "max_length": 40, "eos_token_id": 2, "min_length": None}, None),
        ({"top_k": 3, "text_config": {"top_k": 4, "do_sample": True, "eos_token_id": [5, 6]}}, None),
        ({"force_bos_token_to_be_generated": True, "bos_token_id": 7}, None),
        (
            {"repetition_penalty": 1.3, "do_sample": True, "eos_token_id": 2},
            {"eos_token_id": 3, "min_length": 4},
        ),
    ],
)
def test_config_json_counts_as_it_does_in_transformers(tmp_path, config, generation):
    ours = read(tmp_path, config, generation)
    legacy = {} if generation else {"config_file_name": "config.json", "_from_model_config": True}
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path, **legacy)
    assert {name: ours.stated.get(name) for name in KINDS} == {
        name: getattr(theirs, name, None) for name in KINDS
    }


def test_an_end_token_that_the_file_leaves_out_comes_from_config_json(tmp_path):
    assert read(tmp_path, {"eos_token_id": 2}, {"top_k": 3}).params({}).eos_token_id == (2,)


def test_max_length_counts_the_prompt_and_gives_way_to_max_new_tokens():
    config = GenerationConfig({"max_length": 20})
    assert (GenerationConfig().params({}).new_tokens(5), config.params({}).new_tokens(5)) == (128, 15)
    assert config.params({"max_new_tokens": 50}).new_tokens(30) == 50
    with pytest.raises(UsageError, match="max_length"):
        config.params({}).new_tokens(20)


@pytest.mark.parametrize(
    ("stated", "options", "says"),
    [
        (
            {"eos_token_id": "</s>"},
            {},
            "eos_token_id must be a token id .* generation_config.json of .* '</s>'",
        ),
        ({}, {"suppress_tokens": [1 << 70]}, "suppress_tokens must be"),
        ({"bad_words_ids": [[]]}, {}, "bad_words_ids must be"),
        ({}, {"repetition_penalty": 0}, "repetition_penalty must be a number above 0, not 0"),
        ({}, {"min_p": 2, "temperature": 0}, "min_p must be"),
        ({}, {"temperature": 10**400}, "temperature must be"),
        ({}, {"temprature": 1}, "did you mean temperature"),
    ],
)
def test_a_bad_value_or_name_is_told_with_where_it_came_from(tmp_path, stated, options, says):
    with pytest.raises(UsageError, match=says):
        read(tmp_path, {}, stated).params(options)


def test_options_that_equal_valid_ones_of_an_earlier_call_are_still_checked():
    config = GenerationConfig()
    assert config.params({"max_new_tokens": 1}).max_new_tokens == 1
    assert config.params({"num_beams": 2}, beams=True).num_beams == 2
    assert config.params({"eos_token_id": (1,)}).eos_token_id == (1,)
    for options in (
        {"max_new_tokens": True},
        {"max_new_tokens": 1.0},
        {"num_beams": 2},
        {"eos_token_id": (True,)},
    ):
        with pytest.raises(UsageError, match=next(iter(options))):
            config.params(options)
