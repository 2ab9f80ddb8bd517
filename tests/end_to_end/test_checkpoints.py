"""Checkpoints as they are really saved."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import aotc
from aotc.runtime.weights.reading import random_reader
from tests.support import encoders
from tests.support.decoders import PROMPTS, greedy, save_tiny

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    eager = save_tiny(root / "model", "qwen2")
    aotc.build(root / "model", cache_dir=root / "cache", level=0, target="cpu")
    return eager, lambda weights: aotc.load(root / "model", cache_dir=root / "cache", weights=weights)


def tokens(model):
    return model.generate(PROMPTS[0], 6, ignore_eos=True)


def test_shards_in_another_dtype_load(built, tmp_path):
    other = save_tiny(tmp_path / "float32", "qwen2", seed=1)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.copy_(parameter.half())
    expected = greedy(other, PROMPTS[0], 6)
    other.half().save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    assert tokens(built[1](tmp_path / "shards")) == expected != greedy(built[0], PROMPTS[0], 6)


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_weight_is_found_under_either_name(left_out, built):
    eager, load = built
    state = {name: tensor for name, tensor in eager.state_dict().items() if name != left_out}
    assert tokens(load(state)) == greedy(eager, PROMPTS[0], 6)


def edit_checkpoint(folder, change):
    """Replaces the checkpoint's tensors by what `change` makes of them."""
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def test_a_head_that_differs_from_the_embedding_is_untied(built, tmp_path):
    built[0].save_pretrained(tmp_path)
    edit_checkpoint(tmp_path, lambda tensors: tensors | {"lm_head.weight": torch.randn(101, 48)})
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS[0], 6)
    assert tokens(built[1](tmp_path)) == expected != greedy(built[0], PROMPTS[0], 6)


@pytest.mark.parametrize("weights", ["as saved", "with a copy", "random"])
def test_tied_weights_that_are_equal_are_held_once(weights, built, tmp_path):
    # In another dtype, so that a load must copy them.
    copy.deepcopy(built[0]).half().save_pretrained(tmp_path)
    if weights == "with a copy":
        edit_checkpoint(tmp_path, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    model = built[1]("random" if weights == "random" else tmp_path)
    model.warmup()
    tables = [tensor for tensor in model._backbone.executor.weights.values() if tensor.shape == (101, 48)]
    assert len({table.data_ptr() for table in tables}) == 1


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("T5ForConditionalGeneration", ["lm_head.weight", "decoder.embed_tokens.weight"]),
        ("RobertaForMaskedLM", ["lm_head.decoder.weight"]),
    ],
)
def test_other_families_untie_what_differs_too(name, keys, tmp_path):
    saved = encoders.save_tiny(tmp_path, name)
    aotc.build(tmp_path, level=0, target="cpu")
    inputs = encoders.tiny_inputs(saved, 2)
    if saved.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[0, 7, 30], [0, 9, 4]])
    for key in keys:
        edit_checkpoint(tmp_path, lambda tensors, key=key: tensors | {key: torch.randn(101, 32)})
        eager = type(saved).from_pretrained(tmp_path)
        assert not torch.allclose(eager(**inputs).logits, saved(**inputs).logits, atol=0.1)
        encoders.assert_same_outputs(aotc.load(tmp_path, device="cpu"), eager, inputs)


def test_a_missing_buffer_is_named(tmp_path):
    encoders.save_tiny(tmp_path, "ResNetForImageClassification")
    aotc.build(tmp_path, level=0, target="cpu")
    edit_checkpoint(tmp_path, lambda tensors: {k: t for k, t in tensors.items() if "num_batches" not in k})
    aotc.load(tmp_path, device="cpu")
    edit_checkpoint(tmp_path, lambda tensors: {k: t for k, t in tensors.items() if "running_var" not in k})
    with pytest.raises(aotc.Error, match=r"has no tensor resnet\..*running_var"):
        aotc.load(tmp_path, device="cpu")


def test_a_buffer_that_the_model_calls_optional_may_be_missing(tmp_path):
    saved = encoders.save_tiny(tmp_path, "BartForConditionalGeneration")
    edit_checkpoint(tmp_path, lambda tensors: {k: t for k, t in tensors.items() if k != "final_logits_bias"})
    aotc.build(tmp_path, level=0, target="cpu")
    inputs = encoders.tiny_inputs(saved, 2) | {"decoder_input_ids": torch.tensor([[2, 7], [2, 9]])}
    saved.final_logits_bias.zero_()
    encoders.assert_same_outputs(aotc.load(tmp_path, device="cpu"), saved, inputs)


def test_names_without_the_base_models_prefix_load(built):
    eager, load = built
    assert tokens(load(eager.model.state_dict())) == greedy(eager, PROMPTS[0], 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP: None}, f"has no tensor {UP}"),
        ({UP: torch.zeros(3, 48)}, rf"{UP} .* has shape \[3, 48\], and the model needs \[70, 48\]"),
        ({UP: torch.zeros(70, 48, dtype=torch.int8)}, f"{UP} .* is quantized to int8"),
        ({UP.removeprefix("model."): torch.zeros(70, 48)}, "differ .* and the bundle reads them as one"),
    ],
)
def test_a_bad_tensor_is_named(change, message, built, tmp_path):
    state = {name: t.clone() for name, t in (built[0].state_dict() | change).items() if t is not None}
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(aotc.Error, match=message):
        built[1](tmp_path)


def test_a_truncated_checkpoint_is_named(built, tmp_path):
    built[0].save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(aotc.Error, match=r"model\.safetensors cannot be read"):
        built[1](tmp_path)


def test_the_checkpoint_that_the_config_names_comes_before_the_usual_one(built, tmp_path):
    save_tiny(tmp_path, "qwen2", seed=1)
    (tmp_path / "model.safetensors").rename(tmp_path / "ema.safetensors")
    built[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "ema.safetensors"}))
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS[0], 6)
    assert tokens(built[1](tmp_path)) == expected != greedy(built[0], PROMPTS[0], 6)
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "../a.safetensors"}))
    with pytest.raises(aotc.Error, match="not one of its safetensors files"):
        built[1](tmp_path)


def test_files_with_no_index_load_unless_two_hold_one_tensor(built, tmp_path):
    state = {name: tensor.clone() for name, tensor in built[0].state_dict().items()}
    save_file({UP: state.pop(UP)}, tmp_path / "a.safetensors", {"format": "pt"})
    save_file(state, tmp_path / "b.safetensors", {"format": "pt"})
    assert tokens(built[1](tmp_path)) == greedy(built[0], PROMPTS[0], 6)
    save_file({UP: torch.zeros(70, 48)}, tmp_path / "c.safetensors")
    with pytest.raises(aotc.Error, match=f"a.safetensors and c.safetensors both hold {UP}"):
        built[1](tmp_path)


def test_tensors_at_odd_offsets_load(built, tmp_path):
    built[0].save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    data = file.read_bytes()
    size = int.from_bytes(data[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert tokens(built[1](tmp_path)) == greedy(built[0], PROMPTS[0], 6)


def test_saving_over_a_checkpoint_leaves_the_model_that_maps_it_as_it_was(built, tmp_path):
    built[0].save_pretrained(tmp_path)
    model = built[1](tmp_path)
    save_tiny(tmp_path, "qwen2", seed=1)
    assert tokens(model) == greedy(built[0], PROMPTS[0], 6)


def test_a_random_weight_that_is_tied_is_made_once(built):
    model = built[1]("random")
    weights = model._rank.program("backbone").weights.values()
    read = random_reader(torch.device("cpu"), {})
    embedding, head = [read(weight) for weight in weights if weight.tied]
    assert embedding.data_ptr() == head.data_ptr() and head.std() > 0


def test_random_weights_are_the_same_each_time(built):
    ids = torch.tensor(PROMPTS[:1])
    first, second = (built[1]("random")(input_ids=ids).logits for _ in range(2))
    assert torch.equal(first, second) and first.std() > 0
