"""A checkpoint's tensors are renamed and converted as transformers does it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    ConversionOps,
    PermuteForRope,
    PrefixChange,
    Transpose,
    WeightConverter,
    WeightRenaming,
)

import aotc
from aotc.frontend.hf.conversions import record_conversions
from aotc.frontend.hf.weightless import instantiate
from aotc.ir.plan import TensorType, Weight
from aotc.runtime.weights.checkpoint import Checkpoint
from tests.support.decoders import PROMPTS, greedy, save_tiny, tiny_config

QKV = ["q_proj.weight", "k_proj.weight", "v_proj.weight"]
SIZES = dict(num_hidden_layers=1, num_key_value_heads=6)


class Double(ConversionOps):
    def convert(self, input_dict, source_patterns, target_patterns, **kwargs):
        (tensors,) = input_dict.values()
        return {target_patterns[0]: tensors[0] * 2}

    @property
    def reverse_op(self):
        return self


@pytest.fixture
def register(monkeypatch):
    """Gives Llama these transforms for one test."""
    conversion_mapping.get_checkpoint_conversion_mapping("llama")
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    return lambda *transforms: monkeypatch.setitem(table, "llama", list(transforms))


def assert_reads_as_transformers(folder):
    """Each weight, whole and in a slice of each dimension, is the one that `from_pretrained` makes."""
    eager, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    sources = record_conversions(instantiate(type(eager), eager.config, "float32")).sources
    checkpoint = Checkpoint.from_files([folder / "model.safetensors"], "saved")
    for name, tensor in eager.state_dict().items():
        kind, found = TensorType(tuple(tensor.shape), "float32"), tuple(sources[name])
        assert torch.equal(checkpoint.find(Weight(name, kind, found)), tensor), name
        for dim in range(tensor.dim()):
            part = checkpoint.find(Weight(name, kind, found, ((dim, 5, 41),)))
            assert torch.equal(part, tensor.narrow(dim, 5, 36)), name


def test_chains_of_conversions_give_transformers_weights_and_their_slices(register, tmp_path):
    register(
        WeightRenaming("ln_f", "model.norm"),
        WeightConverter("qkv.weight", QKV, [Chunk(0), PermuteForRope(permute_layer_names=["q_proj"])]),
        WeightConverter(["up_a.weight", "up_b.weight"], "up_proj.weight", [Concatenate(1), Transpose()]),
        WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]),
    )
    state = save_tiny(tmp_path, "llama", **SIZES).state_dict()
    saved = load_file(tmp_path / "model.safetensors")
    assert not any(name.endswith((*QKV, "up_proj.weight")) for name in saved) and len(saved) < len(state)
    assert_reads_as_transformers(tmp_path)


def test_layouts_that_only_publishers_write_load(register, tmp_path):
    register(
        PrefixChange(prefix_to_remove="language_model", model_prefix="model"),
        WeightConverter("down_proj.weight", "down_proj.weight", [Transpose(check_dims=True)]),
    )
    state = save_tiny(tmp_path, "llama", **SIZES).state_dict()
    assert_reads_as_transformers(tmp_path)
    published = {
        name.replace("model.", "model.language_model."): t.t().contiguous() if "down_proj" in name else t
        for name, t in state.items()
    }
    save_file(published, tmp_path / "model.safetensors", {"format": "pt"})
    assert_reads_as_transformers(tmp_path)


def test_a_conversion_that_keeps_the_name_and_shape_is_made_exactly_once(register, tmp_path):
    register(WeightConverter("o_proj.weight", "o_proj.weight", [Transpose()]))
    eager = save_tiny(tmp_path, "llama", **SIZES, tie_word_embeddings=True)
    aotc.build(tmp_path, level=0, target="cpu")
    for weights in (None, eager.state_dict(), eager.model.state_dict()):
        model = aotc.load(tmp_path, device="cpu", weights=weights)
        assert model.generate(PROMPTS[0], 6, ignore_eos=True) == greedy(eager, PROMPTS[0], 6)
    with pytest.raises(aotc.Error, match=r"rearranges .*o_proj\.weight .* cannot tell in which form"):
        aotc.load(tmp_path, device="cpu", weights=load_file(tmp_path / "model.safetensors"))


def test_a_conversion_that_computes_is_refused_by_name(register, tmp_path):
    register(WeightConverter("o_proj.weight", "o_proj.weight", [Double()]))
    tiny_config("llama", **SIZES).save_pretrained(tmp_path)
    with pytest.raises(aotc.BuildError, match=r"o_proj\.weight through Double, .* calls torch's mul"):
        aotc.build(tmp_path, level=0, target="cpu")
