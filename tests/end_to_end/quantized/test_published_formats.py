"""Checkpoints that their formats' own libraries packed, against transformers on what those say they hold."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import aotc
from aotc.compiler import build as compiler_build
from aotc.ir.plan import Ref, leaves
from aotc.ops.library import REPACK
from aotc.runtime.weights.checkpoint import Checkpoint
from aotc.runtime.weights.reading import checkpoint_reader, load_weights
from tests.support import encoders, vision_language
from tests.support.decoders import PROMPTS
from tests.support.passes import answers, assert_as_eager, build, programs, save_adapter, save_model
from tests.support.processes import run_ranks
from tests.support.quantized import (
    SIZES,
    compress_folder,
    compressed,
    compressed_scheme,
    compressed_settings,
    fp8,
    mxfp4_folder,
    pack_folder,
    save_packed,
)

# Made by scripts/fixtures/quantized.py, each beside its logits. Then the layouts that its layers stay in.
CHECKPOINTS = Path(__file__).with_name("checkpoints")
SAVED = {
    "awq": {"int4-g32-float32-zeros": 6},
    "gptq-act-order": {"int4-g32-float32-zeros": 7},
    "gptq-8": {"int8-g32-float32-zeros": 4},
    "gptq-v2": {"int4-g32-float32-zeros": 6, "int8-row-float32-zeros": 1},
    "modelopt-fp8": {"e4m3-row-float32-xstatic": 7},
    "modelopt-mixed": {"e4m3-row-float32-xstatic": 4, "e2m1-g16-e4m3-rowscale": 3},
}


def tiny(folder, kind, **changes):
    save_model(folder, kind, **SIZES | {"num_hidden_layers": 1} | changes)


def every_compressed_scheme(folder):
    """Fourteen layers, an embedding and a head, in as many schemes."""
    tiny(folder, "llama", num_hidden_layers=2)
    presets = {
        "0.self_attn.q": ("W4A16", dict(group_size=32)),
        "0.self_attn.k": ("W4A16_ASYM", dict(group_size=16)),
        "0.self_attn.v": ("W8A16", dict(group_size=32, strategy="group", symmetric=False)),
        "0.self_attn.o": ("FP8_BLOCK", dict(block_structure=[16, 64])),
        "0.mlp.(gate|up)": ("NVFP4", {}),
        "0.mlp.down": ("MXFP4A16", {}),
        "1.self_attn.[qkv]": ("FP8", {}),
        "1.self_attn.o": ("W8A8", dict(symmetric=False)),
        "1.mlp.gate": ("W4A16", dict(group_size=None, strategy="channel")),
        "1.mlp.down": ("W4A16_ASYM", dict(group_size=64)),
    }
    schemes = [compressed_scheme(name, [f"re:.*{at}_proj"], **more) for at, (name, more) in presets.items()]
    schemes.append(compressed_scheme("W8A16", ["Embedding"], group_size=None, strategy="channel"))
    return compress_folder(folder, [*schemes, compressed_scheme("FP8_DYNAMIC")], ["re:.*1.mlp.up_proj"])


def fp8_blocks(folder, kind, block, scale_fmt="float", **changes):
    tiny(folder, kind, **changes)
    settings = dict(quant_method="fp8", fmt="e4m3", weight_block_size=block, scale_fmt=scale_fmt)
    settings["modules_to_not_convert"] = ["gate", "lm_head", "model.layers.0.self_attn.o_proj"]

    def pack(name, weight):
        is_skipped = name.endswith(("embed_tokens", *settings["modules_to_not_convert"]))
        return None if is_skipped else fp8(weight, block, scale_fmt)

    return pack_folder(folder, pack, settings)


def experts_taken_apart(folder):
    """Llama 4 keeps its experts stacked and transposed, and llm-compressor makes linear layers of them."""
    tiny(folder, "llama4_text", no_rope_layers=[1])
    scheme, values = compressed_scheme("FP8_DYNAMIC"), load_file(folder / "model.safetensors")
    tensors = dict(values)
    for key in [key for key in values if key.endswith("_proj")]:
        path, _, stack = key.rpartition(".")
        names = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        for number, matrix in enumerate(tensors.pop(key).clone()):
            parts = [compressed(each, scheme) for each in matrix.T.chunk(len(names))]
            values[key][number] = torch.cat([part.values for part in parts]).T
            for name, part in zip(names, parts, strict=True):
                tensors |= {f"{path}.{number}.{name}.{suffix}": t for suffix, t in part.tensors.items()}
    ignore = ["lm_head", "re:.*self_attn", "re:.*router", "re:.*shared_expert"]
    return save_packed(folder, tensors, values, compressed_settings([scheme], ignore))


def experts_that_differ(folder):
    tiny(folder, "mixtral")
    schemes = [compressed_scheme("W4A16", ["re:.*experts.[01].w"], group_size=32), compressed_scheme("FP8")]
    return compress_folder(folder, schemes, ["lm_head", "re:.*experts.4.w2"])


def tied_to_a_quantized_embedding(folder):
    tiny(folder, "llama", tie_word_embeddings=True)
    return compress_folder(folder, [compressed_scheme("W4A16", ["re:.*embed_tokens"], group_size=32)])


def gpt_oss(folder):
    tiny(folder, "gpt_oss", intermediate_size=96)
    return mxfp4_folder(folder)


MADE = {
    "compressed": every_compressed_scheme,
    "fp8-latent": partial(
        fp8_blocks,
        kind="glm4_moe_lite",
        block=[16, 16],
        num_hidden_layers=2,
        num_key_value_heads=4,
        head_dim=None,
    ),
    "fp8-ue8m0": partial(
        fp8_blocks, kind="mixtral", block=[128, 128], scale_fmt="ue8m0", intermediate_size=320
    ),
    "fp8-tensor": partial(fp8_blocks, kind="qwen2", block=None),
    "llama4": experts_taken_apart,
    "experts-differ": experts_that_differ,
    "gpt-oss": gpt_oss,
    "tied": tied_to_a_quantized_embedding,
}
KEPT = SAVED | {
    "fp8-latent": {"e4m3-g16-float32": 15},
    "fp8-ue8m0": {"e4m3-row-float32-xgroup": 4, "e4m3-g128-float32-xgroup": 1},
    "fp8-tensor": {"e4m3-row-float32-xrow": 6},
    "llama4": {"e4m3-row-float32-xrow": 2},
    "experts-differ": {"e4m3-row-float32-xstatic": 4},
    "gpt-oss": {"e2m1-g32-e8m0": 2},
    "tied": {},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantized")


@pytest.fixture(scope="module")
def judges(root):
    return {name: make(root / name) for name, make in MADE.items()}


def folder_of(name, root):
    return CHECKPOINTS / name if name in SAVED else root / name


def assert_logits(logits, name, judges):
    if name in SAVED:
        expected = load_file(CHECKPOINTS / f"{name}.safetensors")["logits"]
    else:
        expected = judges[name](torch.tensor(PROMPTS[:1])).logits[0].detach()
    torch.testing.assert_close(
        torch.as_tensor(logits), expected, atol=3e-4, rtol=3e-4, msg=lambda m: f"{name}: {m}"
    )


def kept(program):
    """How many of a program's weights stay packed in each layout."""
    counts = {}
    for op in program.setup:
        if op.op == REPACK:
            counts[op.args[1]] = counts.get(op.args[1], 0) + sum(isinstance(x, Ref) for x in leaves(op.args))
    return counts


@pytest.mark.parametrize("name", [*SAVED, *MADE])
def test_a_checkpoint_gives_the_logits_of_its_values_and_stays_packed(name, root, judges):
    outcome = build(folder_of(name, root), root / "cache")
    model = aotc.load(folder_of(name, root), cache_dir=root / "cache", device="cpu")
    assert_logits(model(input_ids=torch.tensor(PROMPTS[:1])).logits[0], name, judges)
    counts = kept(*programs(root / "cache", outcome.manifest))
    if name == "compressed":
        assert (len(counts), sum(counts.values())) == (11, 14)
    else:
        assert counts == KEPT[name]
    assert any("a load widens" in note for note in outcome.notes) == (
        name in ("fp8-latent", "experts-differ")
    )
    random = aotc.load(folder_of(name, root), cache_dir=root / "cache", device="cpu", weights="random")
    assert 0.05 < random(input_ids=torch.tensor(PROMPTS[:1])).logits.std() < 0.5


def test_ranks_slice_packed_weights_even_through_a_group(root, judges):
    names = ["awq", "gptq-act-order", "modelopt-mixed", "compressed", "fp8-ue8m0", "gpt-oss", "compressed"]
    splits = [dict(tp=2)] * 6 + [dict(pp=2)]
    loads = [dict(split, model=folder_of(name, root)) for name, split in zip(names, splits, strict=True)]
    for load, split in zip(loads, splits, strict=True):
        assert not any("not split" in note for note in build(load["model"], root / "ranks", **split).notes)
    code = """
    models = [aotc.load(**load, cache_dir=given["cache"], device="cpu") for load in given["loads"]]
    result = [model(input_ids=torch.tensor(given["ids"])).logits[0].tolist() for model in models]
    """
    for rank in run_ranks(2, code, dict(loads=loads, cache=root / "ranks", ids=PROMPTS[:1])):
        for name, logits in zip(names, rank, strict=True):
            assert_logits(logits, name, judges)


def test_a_cpu_undoes_joins_so_that_fp8_codes_stay_mapped(tmp_path, monkeypatch):
    folder, for_cpu = CHECKPOINTS / "modelopt-fp8", compiler_build._for_cpu
    monkeypatch.setattr(
        compiler_build,
        "_for_cpu",
        lambda graph, recipe, target: for_cpu(graph, replace(recipe, level=1), target),
    )
    (program,) = programs(tmp_path, build(folder, tmp_path).manifest)
    model = aotc.load(folder, cache_dir=tmp_path, device="cpu")
    assert_logits(model(input_ids=torch.tensor(PROMPTS[:1])).logits[0], "modelopt-fp8", {})
    tensors = load_file(folder / "model.safetensors")
    read = checkpoint_reader(Checkpoint.from_tensors(tensors, "tensors"), defaultdict(lambda: torch.ones(8)))
    held = [tensors.values(), load_weights(program, read, torch.device("cpu"), {}).values()]
    stored, loaded = (
        {each.data_ptr() for each in found if each.dtype == torch.float8_e4m3fn} for found in held
    )
    assert len(stored) == 7 and loaded == stored


def test_an_adapter_adds_to_packed_weights(root, judges, tmp_path):
    merged = save_adapter(judges["compressed"], tmp_path / "adapter", 4)
    build(root / "compressed", tmp_path / "cache", lora_rank=4)
    model = aotc.load(root / "compressed", cache_dir=tmp_path / "cache", device="cpu")
    model.load_lora(tmp_path / "adapter")
    assert_as_eager(answers(model), merged, tolerance=1e-3)


def test_an_encoder_keeps_its_layers_and_its_pooler_packed(tmp_path):
    encoders.save_tiny(tmp_path / "model", "BertModel", num_hidden_layers=1)
    judge = compress_folder(tmp_path / "model", [compressed_scheme("W4A16_ASYM", group_size=8)], [])
    build(tmp_path / "model", tmp_path / "cache")
    model = aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu")
    encoders.assert_same_outputs(model, judge, encoders.tiny_inputs(judge, 2))


def test_a_tower_is_quantized_where_its_checkpoint_names_say_so(tmp_path):
    vision_language.save_tiny(tmp_path / "model", "qwen2_5_vl", num_hidden_layers=1)
    judge = compress_folder(tmp_path / "model", [compressed_scheme("FP8")], ["lm_head", "re:visual.blocks.1"])
    build(tmp_path / "model", tmp_path / "cache")
    model = aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu")
    vision_language.assert_logits_match(model, judge, vision_language.batch("qwen2_5_vl", [[(2, 2)]]))


@pytest.mark.parametrize("has_weights", [True, False])
def test_verify_compares_with_the_eager_model_on_the_same_values(has_weights, root, tmp_path):
    folder = CHECKPOINTS / "modelopt-mixed"
    build(folder, root / "verified")
    result = aotc.verify(
        cache_dir=root / "verified", against_eager=True, model=folder if has_weights else None
    )
    (verdict,) = [bundle.eager for bundle in result.bundles]
    assert verdict.result == "agrees" and verdict.distance < 1e-4
