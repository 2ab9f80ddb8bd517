"""Each listed architecture in 16 bits, if it is published so. The other tests run them all in float32."""

import pytest
import torch
import transformers

import aotc
from aotc.api.verify.compare_pieces import distance
from tests.support import decoders, encoders, hybrids, passes, vision_language

DECODERS = [kind for kind in (*decoders.SETTINGS, *passes.EXPERTS, *hybrids.HYBRIDS) if kind != "gpt2"]
PADDED = {
    "Qwen3Model": "bfloat16",
    "DebertaV2ForSequenceClassification": "float16",
    "BartForConditionalGeneration": "float16",
    "MarianMTModel": "float16",
    "WhisperForConditionalGeneration": "float16",
}
# Relative L2 distances from transformers in the same dtype.
TOLERANCE = {"bfloat16": 0.04, "float16": 0.005}


def both(folder, cls, dtype, **options):
    """aotc's model of a checkpoint, and transformers'."""
    passes.build(folder, folder / "cache", dtype=dtype)
    eager = cls.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="eager", **options)
    return aotc.load(folder, cache_dir=folder / "cache", device="cpu"), eager


@torch.no_grad()
def assert_near(model, eager, inputs, dtype):
    inputs = {name: x.to(getattr(torch, dtype)) if x.is_floating_point() else x for name, x in inputs.items()}
    actual, expected = model(**inputs), eager(**inputs)
    name = "logits" if "logits" in expected else "last_hidden_state"
    assert actual[name].dtype == expected[name].dtype
    assert distance(actual[name], expected[name]) < TOLERANCE[dtype]


@pytest.mark.parametrize("kind", DECODERS)
def test_a_decoder_runs_in_bfloat16(kind, tmp_path):
    save = hybrids.save_hybrid if kind in hybrids.HYBRIDS else passes.save_model
    saved = save(tmp_path, kind, noise=0.05)
    model, eager = both(tmp_path, type(saved), "bfloat16", experts_implementation="eager")
    prompt = decoders.PROMPTS[0]
    assert_near(model, eager, {"input_ids": torch.tensor([prompt])}, "bfloat16")
    tokens = model.generate(prompt, 3, temperature=0, ignore_eos=True)
    logits = eager(torch.tensor([prompt + tokens[:-1]])).logits[0, -3:].float()
    assert (logits.amax(1) - logits[range(3), tokens] <= TOLERANCE["bfloat16"] * logits.amax(1)).all()


@pytest.mark.parametrize("kind", vision_language.SETTINGS)
def test_a_vision_language_model_runs_in_bfloat16(kind, tmp_path):
    saved = vision_language.save_tiny(tmp_path, kind, noise=0.05)
    assert_near(*both(tmp_path, type(saved), "bfloat16"), vision_language.batch(kind, [[(2, 3)]]), "bfloat16")


@pytest.mark.parametrize(("name", "dtype"), PADDED.items())
def test_an_encoder_or_encoder_decoder_runs_in_16_bits(name, dtype, tmp_path):
    saved = encoders.save_tiny(tmp_path, name, noise=0.05)
    inputs = encoders.tiny_inputs(saved, 2)
    if saved.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[2, 7, 30], [2, 9, 4]])
    assert_near(*both(tmp_path, type(saved), dtype), inputs, dtype)


def test_gemma_splits_every_block_between_ranks_in_bfloat16(tmp_path):
    decoders.save_tiny(tmp_path, "gemma3_text")
    assert not passes.build(tmp_path, tmp_path / "cache", dtype="bfloat16", tp=2).notes


def test_what_transformers_keeps_in_float32_does_not_overflow_in_float16(tmp_path):
    saved = encoders.save_tiny(tmp_path, "T5EncoderModel")
    with torch.no_grad():
        saved.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e5
    saved.save_pretrained(tmp_path)
    model, eager = both(tmp_path, transformers.T5EncoderModel, "float16")
    assert_near(model, eager, encoders.tiny_inputs(saved, 2), "float16")


@pytest.mark.parametrize("largest", [65504, 1e6])
def test_bart_clamps_its_values_only_if_one_overflows(largest, tmp_path):
    saved = encoders.save_tiny(tmp_path, "BartForConditionalGeneration", encoder_layers=1)
    with torch.no_grad():
        norm = saved.model.encoder.layers[0].final_layer_norm
        norm.weight[0], norm.bias[0] = 0, largest
    saved.save_pretrained(tmp_path)
    model, eager = both(tmp_path, type(saved), "float16")
    inputs = encoders.tiny_inputs(saved, 2) | {"decoder_input_ids": torch.tensor([[2], [2]])}
    actual, expected = (each(**inputs).encoder_last_hidden_state[..., 0] for each in (model, eager))
    assert torch.equal(actual, expected) and (expected == 65504).all() == (largest == 65504)


def test_what_transformers_always_keeps_in_float32_stays_so_in_bfloat16(tmp_path):
    routing = dict(
        n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, first_k_dense_replace=1
    )
    saved = decoders.save_tiny(tmp_path, "glm4_moe", noise=0.05, head_dim=8, **routing)
    # Steps that bfloat16 would round away decide which experts run.
    saved.model.layers[1].mlp.gate.e_score_correction_bias.copy_(2048 + 2 * torch.arange(4))
    saved.save_pretrained(tmp_path)
    model, eager = both(tmp_path, type(saved), "bfloat16", experts_implementation="eager")
    assert_near(model, eager, {"input_ids": torch.tensor(decoders.PROMPTS[:1])}, "bfloat16")
    (program,) = passes.programs(tmp_path / "cache", model.manifest)
    wide = {name for name, tensor in eager.state_dict().items() if tensor.dtype == torch.float32}
    assert wide and wide <= {each.name for each in program.weights.values() if each.type.dtype == "float32"}
