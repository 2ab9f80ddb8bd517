"""A config.json is read as transformers reads it."""

import json
import math
import re

import pytest
import torch
import transformers

import aotc
from aotc.frontend.hf.weightless import instantiate, read_config
from aotc.hf.files import open_model
from tests.support.bundles import model_folder
from tests.support.decoders import PROMPTS, save_tiny, tiny_config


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


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("hidden_size", '"hidden_size": "48"', "expected int"),
        ("hidden_size", '"hidden_size": 50', "not a multiple"),
        ("num_attention_heads", '"num_attention_heads": 0', "by zero"),
        ("num_key_value_heads", '"num_key_value_heads": 4', "not a multiple"),
        ("hidden_act", '"hidden_act": "SiLU"', "'SiLU'"),
        ("model_type", '"model_type": "LLaMA"', "does not know"),
        ("model_type", '"Model_Type": "llama"', "does not know"),
        ("use_cache", '"torch_dtype": "BF16"', "'BF16'"),
        ("rms_norm_eps", '"RMS-norm-eps": 0.1', "write it as rms_norm_eps"),
        ("rms_norm_eps", '"rms_norm_eps": NaN', "rms_norm_eps cannot be nan"),
        ("rope_type", '"rope_type": "Linear"', "'Linear'"),
        ("rope_theta", '"Rope_Theta": 5.0', "write it as rope_theta"),
        ("rope_theta", '"rope_theta": "1e6"', "cannot be '1e6'"),
        ("rope_theta", '"rope_theta": -Infinity', "rope_parameters.rope_theta cannot be -inf"),
        ("rope_theta", '"rope_theta": 1e999', "cannot be inf"),
        ("rope_theta", '"rope_theta": {"__float__": "NaN"}', "rope_theta cannot be nan"),
    ],
)
def test_a_bad_field_is_refused_with_its_line(tmp_path, name, text, says):
    config = {"note": 'a "{" : \n', **json.loads(tiny_config("llama").to_json_string())}
    lines = json.dumps(config, indent=2).splitlines()
    (index,) = (index for index, line in enumerate(lines) if f'"{name}":' in line)
    lines[index] = text + "," * lines[index].endswith(",")
    (tmp_path / "config.json").write_text("\r\n".join(lines), "utf-8-sig")
    with pytest.raises(aotc.BuildError, match=re.escape(says)) as caught:
        aotc.build(tmp_path, level=0)
    named = re.search(r"config\.json, lines? ([\d and]+):", caught.value.message)[1].split(" and ")
    assert str(index + 1) in named and len(named) <= 2


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}])
def test_infinity_may_stand_for_no_bound(tmp_path, infinity):
    folder = model_folder(tmp_path, {"model_type": "bamba", "time_step_limit": [0.0, infinity]})
    assert list(read_config(open_model(folder))[0].time_step_limit) == [0.0, math.inf]


class Large(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.experts = torch.nn.Parameter(
            torch.zeros(1 << 20, 1 << 20) if table < 1 << 24 else torch.zeros(2)
        )
        self.register_buffer("table", torch.full([table], 3, dtype=torch.uint8))

    @classmethod
    def from_config(cls, config, dtype):
        model = cls(config.table)
        model._keep_in_fp32_modules_strict = None
        return model


@pytest.mark.parametrize("table", [0, 1 << 22, 1 << 24])
def test_a_parameter_takes_no_memory_and_a_large_buffer_keeps_its_values(table):
    model = instantiate(Large, transformers.PreTrainedConfig(table=table), "float32")
    assert model.experts.numel() == (1 << 40 if table < 1 << 24 else 2)
    assert torch.equal(model.table, torch.full([table], 3, dtype=torch.uint8))
