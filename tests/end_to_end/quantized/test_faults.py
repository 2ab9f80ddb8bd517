"""Quantized checkpoints that are damaged, or that meet the wrong bundle."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import aotc
from aotc.quant.packing import dequantize
from aotc.runtime.weights.packed import repacking
from tests.support.passes import build, save_model
from tests.support.quantized import SIZES, change_config, compress_folder, compressed_scheme

CHECKPOINTS = Path(__file__).with_name("checkpoints")
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    for name in ("gptq-v2", "modelopt-fp8"):
        build(CHECKPOINTS / name, cache)
    return cache


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-v2", {f"{UP}.scales": None}, f"has no tensor {UP}.scales"),
        ("gptq-v2", {f"{UP}.qweight": None}, f"has no tensor {UP}.qweight"),
        ("gptq-v2", {f"{UP}.scales": torch.ones(96, 2)}, rf"{UP}.scales .* \[96, 2\], .* needs \[2, 96\]"),
        ("gptq-v2", {f"{UP}.qzeros": torch.ones(2, 12)}, f"{UP}.qzeros .* is float32, .* calls for int32"),
        ("gptq-v2", {f"{UP}.g_idx": torch.arange(64) % 2}, f"{UP}.g_idx .* out of order"),
        ("gptq-v2", {f"{UP}.g_idx": torch.arange(64) // 8}, f"{UP}.g_idx .* does not put 32 inputs"),
        ("modelopt-fp8", {f"{DOWN}.input_scale": None}, f"has no tensor {DOWN}.input_scale"),
        ("modelopt-fp8", {f"{DOWN}.pre_quant_scale": torch.rand(96)}, f"has {DOWN}.pre_quant_scale, which"),
        ("modelopt-fp8", {f"{DOWN}.weight_scale": torch.ones(64)}, f"{DOWN}.weight_scale .* has shape"),
        ("modelopt-fp8", {f"{DOWN}.weight": torch.ones(64, 96)}, f"{DOWN}.weight .* is not quantized"),
    ],
)
def test_a_bad_tensor_is_named(name, change, message, cache):
    tensors = load_file(CHECKPOINTS / name / "model.safetensors") | change
    weights = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    with pytest.raises(aotc.Error, match=message):
        aotc.load(CHECKPOINTS / name, cache_dir=cache, device="cpu", weights=weights)


def test_zero_points_that_a_symmetric_bundle_would_ignore_are_refused(tmp_path):
    save_model(tmp_path / "model", "llama", **SIZES, num_hidden_layers=1)
    compress_folder(tmp_path / "model", [compressed_scheme("W4A16", group_size=32)])
    build(tmp_path / "model", tmp_path / "cache")
    tensors, name = load_file(tmp_path / "model" / "model.safetensors"), f"{UP}.weight_zero_point"
    load = partial(aotc.load, tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu")
    # Older releases save the zeros of a symmetric scheme.
    load(weights=tensors | {name: torch.zeros(192, 2, dtype=torch.int8)}).close()
    with pytest.raises(aotc.Error, match=f"has {name}, which"):
        load(weights=tensors | {name: torch.ones(24, 2, dtype=torch.int32)})


def test_symmetric_gptq_in_the_other_version_is_refused(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "gptq-v2", tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    change_config(folder, quantization_config=settings | {"sym": True})
    build(folder, tmp_path / "cache")
    tensors = load_file(folder / "model.safetensors")
    load = partial(aotc.load, folder, cache_dir=tmp_path / "cache", device="cpu")
    load(weights=tensors | {f"{UP}.qzeros": torch.full([2, 12], 0x88888888).int()}).close()
    for name, word, message in ((UP, 0x77777777, "7 .* 8"), (DOWN, 0x7F7F7F7F, "127 .* 128")):
        zeros = torch.full_like(tensors[f"{name}.qzeros"], word)
        with pytest.raises(aotc.Error, match=f"{name}.qzeros .* has {message}"):
            load(weights=tensors | {f"{name}.qzeros": zeros})


def test_a_bundle_serves_only_checkpoints_of_its_own_format(cache, tmp_path):
    quantized, plain = CHECKPOINTS / "modelopt-fp8", tmp_path / "plain"
    shutil.copytree(quantized, plain, ignore=shutil.ignore_patterns("hf_quant_config.json"))
    with pytest.raises(aotc.CacheMiss, match="quantization_config"):
        aotc.load(plain, cache_dir=cache, device="cpu")
    with pytest.raises(aotc.Error, match=r"plain is not quantized, .* are quantized with modelopt"):
        aotc.load(quantized, cache_dir=cache, device="cpu", weights=plain)
    build(plain, tmp_path / "cache")
    with pytest.raises(aotc.CacheMiss, match="quantization_config"):
        aotc.load(quantized, cache_dir=tmp_path / "cache", device="cpu")
    with pytest.raises(aotc.Error, match=r"proj.weight .* is quantized to float8_e4m3fn"):
        aotc.load(plain, cache_dir=tmp_path / "cache", device="cpu")


def test_a_quantized_checkpoint_is_not_quantized_again(tmp_path):
    with pytest.raises(aotc.BuildError, match="quantized already, with awq"):
        build(CHECKPOINTS / "awq", tmp_path, quantize="int8")
    with pytest.raises(aotc.CacheMiss, match="leave out quantize"):
        aotc.load(CHECKPOINTS / "awq", cache_dir=tmp_path, device="cpu", quantize="int8")


def test_awq_with_a_scaled_activation_is_refused(tmp_path):
    config = dict(model_type="starcoder2", num_hidden_layers=1, hidden_size=48, intermediate_size=32)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    )
    with pytest.raises(aotc.BuildError, match=r"act\.scales"):
        build(tmp_path, tmp_path / "cache")


@pytest.mark.parametrize(
    ("preset", "part", "code"),
    [("FP8_DYNAMIC", "weight", 0x7F), ("FP8_BLOCK", "weight", 0xFF), ("NVFP4A16", "weight_scale", 0x7F)],
)
def test_an_e4m3_nan_stays_nan_for_kernels_that_widen_by_bits(preset, part, code, tmp_path, monkeypatch):
    save_model(tmp_path / "model", "llama", **SIZES, num_hidden_layers=1)
    blocks = {"block_structure": [16, 32]} if preset == "FP8_BLOCK" else {}
    compress_folder(tmp_path / "model", [compressed_scheme(preset, **blocks)])
    build(tmp_path / "model", tmp_path / "cache")
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    tensors[f"{DOWN}.{part}"].view(torch.uint8)[3, 1] = code
    faulty = []

    def repack(parts, layout, *rest):
        weight = real(parts, layout, *rest)
        as_read = [
            each.view(torch.uint8).where(each.view(torch.uint8) & 0x7F != 0x7F, 0x7E).view(each.dtype)
            if each.itemsize == 1
            else each
            for each in weight
        ]
        faulty.extend(dequantize(layout, *as_read).isnan().any(1).nonzero().flatten().tolist())
        return weight

    real = repacking.repack
    monkeypatch.setattr(repacking, "repack", repack)
    aotc.load(tmp_path / "model", cache_dir=tmp_path / "cache", device="cpu", weights=tensors).close()
    assert faulty == [3]
