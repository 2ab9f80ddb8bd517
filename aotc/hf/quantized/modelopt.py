"""NVIDIA's ModelOpt: FP8, NVFP4 and MXFP4, alone or mixed layer by layer."""

import fnmatch
from dataclasses import replace

from aotc.hf.quantized.fields import Fields
from aotc.hf.quantized.rules import Layer, Rule, compiled, lineage, perhaps
from aotc.ir.specs.packing import EXPONENTS, Scheme, StoredPart

_PAIRS = StoredPart(("weight",), ("uint8",), packs="inputs")
_FP8 = Scheme("e4m3", StoredPart(("weight",), ("float8_e4m3fn",)), StoredPart(("weight_scale",)), (0, 0))
_NVFP4 = Scheme(
    "e2m1",
    _PAIRS,
    StoredPart(("weight_scale",), ("float8_e4m3fn",)),
    block=(1, 16),
    tensor_scale=StoredPart(("weight_scale_2",)),
)
_MXFP4 = Scheme("e2m1", _PAIRS, StoredPart(("weight_scale",), EXPONENTS), block=(1, 32))
_SCHEMES = {
    "FP8": replace(_FP8, activations="static", input_scale=StoredPart(("input_scale",))),
    "FP8_PER_CHANNEL_PER_TOKEN": replace(_FP8, block=(1, 0), activations="row"),
    "FP8_PB_WO": replace(_FP8, block=(128, 128)),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
}
# Smoothing scales a layer's inputs, and SVDQuant adds a product of low rank.
_FOREIGN = StoredPart(("pre_quant_scale", "svdquant_lora_a"))
_MIXED = "MIXED_PRECISION"
# `config_groups` says again, for other readers, what `quant_algo` does.
_HARMLESS = (
    "config_groups", "producer", "quant_library", "kv_cache_quant_algo", "kv_cache_scheme",
    "kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported",
)  # fmt: skip


def read(fields: Fields) -> Rule:
    """The rule of a config with this `quant_method`, or of an hf_quant_config.json."""
    # With no algorithm, only the KV store was quantized.
    algorithm = fields.choice("quant_algo", (*_SCHEMES, _MIXED, None), None)
    usual = _scheme(fields, algorithm) if algorithm in _SCHEMES else None
    listed = {
        name: _listed_scheme(Fields(entry, f"{fields.path}.quantized_layers[{name!r:.80}]"))
        for name, entry in fields.take("quantized_layers", dict, {}).items()
    }
    if algorithm == _MIXED and not listed:
        raise fields.refusal("quantized_layers", None)
    patterns = map(fnmatch.translate, fields.names("exclude_modules", "ignore"))
    excluded = compiled("|".join(patterns) or "(?!)")
    fields.finish(_HARMLESS if usual else [*_HARMLESS, "group_size"])

    def rule(layer: Layer) -> Scheme | None:
        # An entry for a layer of experts holds for each of them.
        names = dict.fromkeys(each for name in layer.names for each in lineage(name))
        scheme = next((listed[name] for name in names if name in listed), None)
        if scheme or not usual or layer.kind == "embedding" or any(map(excluded.match, names)):
            return scheme
        # Older releases leave the head alone, and do not say so.
        return perhaps(usual) if layer.kind == "head" or "Linear" not in layer.classes else usual

    return rule


def _listed_scheme(fields: Fields) -> Scheme:
    scheme = _scheme(fields, fields.choice("quant_algo", _SCHEMES, None))
    fields.finish()
    return scheme


def _scheme(fields: Fields, algorithm: str) -> Scheme:
    scheme = replace(_SCHEMES[algorithm], foreign=_FOREIGN)
    if group := scheme.block[1]:
        fields.choice("group_size", (group,), group)
    else:
        fields.take("group_size", int, None)
    return scheme
