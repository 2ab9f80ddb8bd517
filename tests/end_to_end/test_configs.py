"""A config.json is read as transformers reads it."""

import pytest
import torch
import transformers

import aotc
from aotc.bundle.source import open_model
from aotc.models.weightless import read_config
from tests.support.bundles import model_folder
from tests.support.decoders import PROMPTS, save_tiny


def test_a_config_that_transformers_gives_another_class_gets_that_class(tmp_path):
    save_tiny(tmp_path, "mistral")
    model_folder(
        tmp_path,
        open_model(tmp_path).config | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    )
    eager, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.tensor(PROMPTS[:1])
    assert eager.config.model_type == "ministral"
    aotc.build(tmp_path, level=0)
    torch.testing.assert_close(aotc.load(tmp_path)(ids).logits, eager(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("field", ["attn_implementation", "experts_implementation"])
def test_a_config_cannot_choose_kernels_from_the_hub(tmp_path, field):
    for chosen, read in (("org/kernel", None), ("eager", "eager")):
        config, _ = read_config(open_model(model_folder(tmp_path, {"model_type": "bert", field: chosen})))
        assert getattr(config, f"_{field}") == read


def test_a_config_never_has_transformers_ask_whether_to_run_its_code(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    config = {"model_type": "vit", "architectures": ["Odd"], "auto_map": {"AutoModelForCausalLM": "odd.Odd"}}
    with pytest.raises(aotc.BuildError):
        aotc.build(model_folder(tmp_path, config), level=0, task="generate")
    assert asked == []
