"""A multimodal checkpoint generates from text, whether or not aotc can compile its tower."""

import json

import pytest
import torch
import transformers
from transformers.masking_utils import create_causal_mask

import aotc
from aotc.api.verify.compare_outputs import compare
from aotc.layers.attention import tracing
from tests.support.decoders import PROMPTS, greedy
from tests.support.processes import aotc_command
from tests.support.vision_language import IMAGE, SETTINGS, save_processor

TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
TEXT = {name: value for name, value in SETTINGS["idefics3"]["text_config"].items() if name != "model_type"}


def save_and_build(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    eager = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in eager.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    eager.save_pretrained(folder)
    save_processor(folder, kind)
    aotc.build(folder, cache_dir=folder / "cache", level=0, target="cpu")
    return eager, aotc.load(folder, cache_dir=folder / "cache", device="cpu")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("vipllava"), TEXT | {"model_type": "llama", "num_hidden_layers": 1}
    tower = TOWER | {"image_size": 8, "patch_size": 4}
    settings = dict(text_config=text, vision_config=tower, image_token_index=IMAGE)
    return folder, *save_and_build(folder, "vipllava", **settings)


def test_it_builds_with_no_flag_and_says_what_it_left_out(built):
    _, eager, model = built
    assert model.manifest.task == "generate" and "cannot compile" in model.manifest.notes[-1]
    assert model.generate(PROMPTS, 5, ignore_eos=True) == [greedy(eager, prompt, 5) for prompt in PROMPTS]
    ids = torch.tensor(PROMPTS[:1])
    logits = model(input_ids=ids, mm_token_type_ids=torch.zeros_like(ids)).logits
    torch.testing.assert_close(logits, eager(ids).logits, atol=2e-4, rtol=2e-4)


def test_chat_uses_the_processors_template_which_reads_only_parts(built):
    model, parts = built[2], [{"type": "text", "text": "w7 w8"}]
    assert model.encode("w7 w8", chat=True) == [7, 8, 5]
    assert model.encode([{"role": "user", "content": parts}]) == [7, 8, 5]


def test_verify_compares_it_with_the_whole_eager_model_and_its_template(built):
    folder, _, model = built
    found = compare(str(folder / "cache"), model.manifest.key, str(folder), trusted=False)
    assert found["on_text"] and found["distance"] < 1e-4


def test_a_template_that_reads_strings_is_given_them(built, tmp_path):
    folder = built[0]
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": "{{ messages[0].content }} w6"})
    )
    assert aotc.load(tmp_path, cache_dir=folder / "cache").encode("w7 w8", chat=True) == [7, 8, 6]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("w7", images=["photo.jpg"]),
        lambda model: model.stream("w7", images=["photo.jpg"]),
        lambda model: model.generate(input_ids=[[7]], pixel_values=torch.zeros(1, 3, 8, 8)),
        lambda model: model([[7]], pixel_values=torch.zeros(1, 3, 8, 8)),
        lambda model: model.generate([{"role": "user", "content": [{"type": "image"}]}]),
        lambda model: model.generate([{"role": "user", "content": [{"image_url": "photo.jpg"}]}]),
    ],
)
def test_images_are_refused_with_the_cause(call, built):
    with pytest.raises(aotc.InputMismatch, match="no compiled tower for images"):
        call(built[2])


def test_the_command_refuses_an_image_with_the_cause(built):
    folder = built[0]
    result = aotc_command("run", "--model", folder, "--cache-dir", folder / "cache", "--image", "photo.jpg")
    assert result.returncode and "no compiled tower for images" in result.stderr


def test_layers_may_differ_in_their_heads_and_share_keys(tmp_path):
    text = TEXT | dict(
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=4,
        head_dim=8,
        global_head_dim=16,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=101,
    )
    eager, model = save_and_build(tmp_path, "gemma4", text_config=text)
    assert [(site.kv_heads, site.head_dim) for site in model.sites] == [(3, 8), (1, 16)] * 2
    assert [site.keys_of for site in model.sites] == [None, None, 0, 1]
    assert model.generate(PROMPTS, 5, ignore_eos=True) == [greedy(eager, prompt, 5) for prompt in PROMPTS]


def test_a_mask_that_reads_an_empty_table_of_images_is_causal():
    def mask_only():
        config = transformers.LlamaConfig(attn_implementation=tracing.IMPLEMENTATION)
        arguments = config, torch.zeros(1, 7, 4), torch.ones(1, 7), None
        mask = create_causal_mask(*arguments, block_sequence_ids=blocks)
        q = torch.zeros(1, 2, 7, 4)
        transformers.AttentionInterface()[tracing.IMPLEMENTATION](torch.nn.Identity(), q, q, q, mask)

    blocks = torch.full((1, 7), -1)
    assert [site.window for site in tracing.survey(mask_only, 64)] == [0]
    blocks[0, 2:4] = 0
    with pytest.raises(aotc.BuildError, match="not causal"):
        tracing.survey(mask_only, 64)
