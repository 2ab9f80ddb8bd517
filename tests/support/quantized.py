"""Quantized checkpoints, packed by their formats' own libraries, and the eager models that they stand for."""

import json
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

# Heads and an MLP whose halves cut groups of 32 and of 64.
SIZES = dict(hidden_size=64, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2, head_dim=16)


class Packed(NamedTuple):
    """A layer's tensors by suffix, and the matrix that its library says they stand for."""

    tensors: dict
    values: torch.Tensor


def judge_of(folder, values):
    """The eager model of the config in `folder`, loaded by transformers from a checkpoint of `values`."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        tensors = {key: each.float().contiguous().clone() for key, each in values.items()}
        save_file(tensors, Path(plain, "model.safetensors"))
        options = dict(attn_implementation="eager", experts_implementation="eager", output_loading_info=True)
        model, found = getattr(transformers, config["architectures"][0]).from_pretrained(plain, **options)
    assert not found["missing_keys"]
    return model.eval()


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def save_packed(folder, tensors, values, settings):
    """Writes a quantized checkpoint over the one in `folder`, and returns its judge."""
    judge = judge_of(folder, values)
    tensors = {key: each.contiguous().clone() for key, each in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, quantization_config=settings)
    return judge


def pack_folder(folder, pack, settings):
    """Quantizes each matrix in `folder` for which `pack(module, weight)` has a result. Returns the judge."""
    values = load_file(folder / "model.safetensors")
    tensors = dict(values)
    for key, weight in values.items():
        name = key.removesuffix(".weight")
        if weight.dim() == 2 and key != name and (packed := pack(name, weight)):
            del tensors[key]
            tensors |= {f"{name}.{suffix}": each for suffix, each in packed.tensors.items()}
            values[key] = packed.values
    return save_packed(folder, tensors, values, settings)


def fp8(weight, block, scale_fmt="float"):
    """transformers' own quantizer and dequantizer."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = types.SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer, (outputs, inputs) = types.SimpleNamespace(quantization_config=config), weight.shape[-2:]
    # It takes only whole blocks. Published checkpoints also have short ones at their edges.
    padded = (
        torch.nn.functional.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0])) if block else weight
    )
    made = Fp8Quantize(quantizer).convert({"a.weight": [padded]})
    codes, scales = made["a.weight"], made["a.weight_scale_inv"]
    given = {"weight": [codes], "weight$": [codes], "weight_scale_inv": [scales.float()]}
    values = Fp8Dequantize(quantizer).convert(given, full_layer_name="weight")["weight"]
    tensors = {"weight": codes[..., :outputs, :inputs], "weight_scale_inv": scales}
    return Packed(tensors, values[..., :outputs, :inputs])


def compressed_scheme(preset, targets=("Linear",), **weights):
    """One of compressed-tensors' preset schemes, with some of its weights' arguments changed."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    return scheme


def compressed_settings(schemes, ignore):
    """The config that compressed-tensors writes for these schemes."""
    from compressed_tensors.quantization import QuantizationConfig

    groups = {f"group_{number}": scheme for number, scheme in enumerate(schemes)}
    format = schemes[0].format.value if len(schemes) == 1 else "mixed-precision"
    config = QuantizationConfig(
        config_groups=groups, format=format, ignore=ignore, quantization_status="compressed"
    )
    return json.loads(config.model_dump_json())


def compressed(weight, scheme):
    """compressed-tensors' scales, packing and dequantization."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = scheme.weights
    whole = weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
    height, width = args.block_structure or whole
    blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    factor = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, factor)
    scales, zeros = (each.flatten() if args.strategy == "tensor" else each for each in (scales, zeros))
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    state |= {} if factor is None else {"weight_global_scale": factor}
    if scheme.input_activations and not scheme.input_activations.dynamic:
        state["input_scale"] = torch.rand(1) + 0.1
    tensors = BaseCompressor.get_value_from_registry(scheme.format.value).compress(state, scheme)
    return Packed(tensors, fake_quantize(weight, scales, zeros, args, global_scale=factor))


def compress_folder(folder, schemes, ignore=("lm_head",)):
    """Quantizes the layers in `folder` that compressed-tensors would, and returns the judge."""
    from compressed_tensors.utils import match_targets

    by_target, linear = {target: each for each in schemes for target in each.targets}, torch.nn.Linear(1, 1)

    def pack(name, weight):
        module = torch.nn.Embedding(1, 1) if "embed" in name else linear
        found = [] if match_targets(name, module, ignore) else match_targets(name, module, by_target)
        return compressed(weight, by_target[found[0]]) if found else None

    return pack_folder(folder, pack, compressed_settings(schemes, list(ignore)))


def mxfp4_folder(folder):
    """Gives the experts of a gpt-oss random codes, under their published names. transformers reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = load_file(folder / "model.safetensors")
    tensors = dict(values)
    for key in [key for key in values if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return save_packed(folder, tensors, values, dict(quant_method="mxfp4", modules_to_not_convert=skipped))
